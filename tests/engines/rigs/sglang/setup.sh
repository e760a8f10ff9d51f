#!/usr/bin/env bash
# Make an environment in which serve.py runs SGLang's HTTP server without a GPU.
#
#   setup.sh DIR [SGLANG_VERSION]      (1.0.1, the default, or 0.5.23; PYTHON picks python)
#
# DIR becomes a virtual environment and DIR/model a model folder with no weights.
# SGLang is installed without its dependencies: the list below is what its HTTP server imports.
# PyPI's torch for Linux is a CUDA build of several GB. It is not needed: point pip at a CPU
# build (PIP_FIND_LINKS or PIP_EXTRA_INDEX_URL) to avoid it.
set -euo pipefail

dir=${1:?usage: setup.sh DIR [SGLANG_VERSION]}
version=${2:-1.0.1}
here=$(cd "$(dirname "$0")" && pwd)

pins=(
  aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 annotated-doc==0.0.7
  annotated-types==0.8.0 anthropic==2.25.0 anyio==4.16.0 apache-tvm-ffi==0.1.11 asttokens==3.0.2
  attrs==26.1.0 blake3==1.0.12 certifi==2026.10.19.post1 charset-normalizer==3.5.3 click==8.5.1
  compressed-tensors==0.18.0 dill==0.4.1 distro==1.9.0 docstring_parser==0.18.0 easydict==1.15
  einops==0.8.2 executing==2.3.0 fastapi==0.168.4 filelock==4.7.0 frozenlist==1.8.0
  fsspec==2026.9.0 gguf==0.19.0 h11==0.16.0 hf-xet==1.8.2 httpcore==1.0.9 httpcore2==2.18.2
  httpx==0.29.0 httpx2==2.18.2 huggingface_hub==1.33.0 idna==3.22 interegular==0.3.3
  ipython==9.19.1 ipython_pygments_lexers==1.2.0 jedi==0.20.2 Jinja2==3.1.6 jiter==0.21.0
  jsonschema==4.26.0 jsonschema-specifications==2025.9.1 llguidance==1.9.1 loguru==0.8.0
  markdown-it-py==4.4.0 MarkupSafe==3.0.4 matplotlib-inline==0.2.2 mdurl==0.1.2 meteorjson==3.13.0
  mpmath==1.3.0 msgspec==0.23.0 multidict==7.3.0 networkx==3.6.1 numpy==2.4.6 openai==2.8.0
  openai-harmony==0.0.4 opentelemetry-api==1.46.2 orjson==3.13.0 packaging==26.4 parso==0.8.8
  partial-json-parser==0.2.1.1.post7 pexpect==4.9.0 pillow==12.3.0 prometheus_client==0.27.0
  prompt_toolkit==3.0.53 propcache==0.5.4 psutil==7.2.2 ptyprocess==0.7.0 pure_eval==0.2.4
  pybase64==1.5.3 pydantic==2.14.4 pydantic_core==2.50.5 Pygments==2.21.1 python-dateutil==4.0.0
  python-multipart==0.0.37 PyYAML==6.0.5 pyzmq==27.3.0 referencing==0.37.0 regex==2026.12.23
  requests==2.34.2 rich==15.0.0 rpds-py==2026.9.1 safetensors==0.8.0 scipy==1.17.1
  sentencepiece==0.2.1 setproctitle==1.3.8 shellingham==1.5.4 sniffio==1.3.1 stack-data==0.6.3
  starlette==1.11.2 sympy==1.14.0 tiktoken==0.14.0 tokenizers==0.23.2 tqdm==4.70.2
  traitlets==5.16.1 transformers==5.19.0 triton==3.9.0 truststore==0.10.5 typer==0.29.5
  typing-inspection==0.4.5 typing_extensions==4.16.0 tzdata==2026.6 urllib3==2.8.1 uvicorn==0.58.0
  uvloop==0.24.0 watchfiles==1.3.0 wcwidth==0.9.6 xgrammar==0.2.9 xxhash==4.1.0 yarl==1.25.1
  zstandard==0.26.0
)

"${PYTHON:-python3}" -m venv "$dir"
pip=("$dir/bin/python" -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install --no-compile torch==2.13.0
"${pip[@]}" install --no-compile --no-deps "${pins[@]}"
"${pip[@]}" install --no-compile jsonschema-rs==0.68.0  # for the middleware, where it is mounted
"${pip[@]}" install --no-compile --no-deps --only-binary=:all: "sglang==$version"
"$dir/bin/python" "$here/../common/vocab.py" "$dir"
"$dir/bin/python" "$here/../dynamo/stub_model.py" "$dir"
echo "Ready: $dir/bin/python $here/serve.py --port 8000 --script RULES.json"
