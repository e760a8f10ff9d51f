"""The Responses API, in place or bridged. Run it: python examples/responses_client.py http://127.0.0.1:8080/v1"""

import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key="none")
with client.responses.stream(model="gpt-oss", input="When is high tide in Brest?") as stream:
    response = stream.get_final_response()
for item in response.output:
    print(f"{item.type}:", item.content[0].text)
