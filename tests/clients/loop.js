// The tool loop on the OpenAI SDK for JavaScript. It prints what loops.py prints.
import OpenAI from "openai";

const ports = [];
const parameters = { type: "object", properties: { port: { type: "string" } } };
const tideTimes = ({ port }) => (ports.push(port), "06:10");
const runner = new OpenAI({ baseURL: process.argv[2], apiKey: "none", maxRetries: 0 }).chat.completions.runTools({
  model: "gpt-oss",
  stream: true,
  messages: [{ role: "user", content: "[loop] When is high tide in Brest?" }],
  tools: [{ type: "function", function: { name: "tide_times", parameters, parse: JSON.parse, function: tideTimes } }],
});
const result = await runner.finalContent().then((answer) => ({ answer }), (error) => ({ error: error.constructor.name }));
console.log(JSON.stringify({ ports, ...result }));
