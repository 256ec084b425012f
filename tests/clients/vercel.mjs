// Holds a conversation of two turns through Vercel's AI SDK, and prints what happened.
// Usage: node vercel.mjs BASE_URL API_KEY MODEL TOOL_SCHEMA FIRST_QUESTION SECOND_QUESTION
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const [baseURL, apiKey, name, schema, first, second] = process.argv.slice(2);
const cities = [];
const weather = tool({
  description: "The weather in a city.",
  inputSchema: jsonSchema(JSON.parse(schema)),
  execute: async ({ city }) => (cities.push(city), city === "Oslo" ? "snow" : "sun"),
});
const model = createOpenAI({ baseURL, apiKey })(name);
const settings = { model, temperature: 0, maxOutputTokens: 200, maxRetries: 0 };

const messages = [{ role: "user", content: first }];
const answer = await generateText({ ...settings, messages, tools: { weather }, stopWhen: stepCountIs(2) });
messages.push(...answer.response.messages, { role: "user", content: second });
const streamed = streamText({ ...settings, messages });

const sent = (await streamed.request).body.input.map((item) => item.type ?? item.role);
console.log(JSON.stringify({ cities, first: answer.text, second: await streamed.text, sent }));
