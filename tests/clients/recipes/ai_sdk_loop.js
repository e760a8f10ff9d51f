// Follows a recipe that defines `model`. Prints the ports that the tool ran with, and the answer.
import * as ai from "ai";
import { z } from "zod";

const [generate, prompt] = process.argv.slice(2);
const ports = [];
const tide_times = ai.tool({
  inputSchema: z.object({ port: z.string() }),
  execute: async ({ port }) => (ports.push(port), `${port}: 06:10`),
});
const result = await ai[generate]({ model, prompt, tools: { tide_times }, stopWhen: ai.stepCountIs(6), maxRetries: 0 });
const answer = await result.text;
console.log(JSON.stringify({ ports, answer }));
