/** From OpenAI's requests to the core's. The core checks the types, and refuses a field that it does not know. */

import { SnugfitError } from "./error.js";
import type { ChatRequest, CompletionRequest, Message, Sampling, Tool } from "./types.js";

export interface CoreRequest {
  input: object;
  settings: object;
}

export function chatRequest(request: ChatRequest): CoreRequest {
  const { messages, tools, tool_choice, ...sampling } = { ...request };
  if (tool_choice && tool_choice !== "auto" && tool_choice !== "none") throw unenforced();
  const offered = tool_choice === "none" ? null : each(tools, functionOf);
  return { input: { messages: each(messages, messageOf) }, settings: { ...settingsOf(sampling), tools: offered } };
}

export function completionRequest(request: CompletionRequest): CoreRequest {
  const { prompt, ...sampling } = { ...request };
  return {
    input: Array.isArray(prompt) ? { tokens: prompt } : { text: prompt ?? null },
    settings: settingsOf(sampling),
  };
}

/** Maps a list's objects. Anything else is left for the core to refuse. */
function each<T>(list: T[] | null | undefined, map: (item: T) => unknown): unknown {
  return Array.isArray(list) ? list.map((item) => item && map(item)) : (list ?? null);
}

function settingsOf(sampling: Sampling): object {
  const { model: _model, stream: _stream, stream_options: _usage, max_completion_tokens, stop, ...rest } = sampling;
  return { ...rest, max_tokens: max_completion_tokens ?? rest.max_tokens, stop: [stop ?? []].flat() };
}

function messageOf({ role, content, reasoning_content, tool_calls, tool_call_id }: Message): object {
  if (Array.isArray(content) && content.some((part) => part?.type !== "text")) {
    throw new SnugfitError("unsupported", "a message has a part that is not text\n  leave out images and sounds");
  }
  return {
    role,
    content: Array.isArray(content) ? content.map((part) => part.text).join("") : (content ?? ""),
    reasoning: reasoning_content ?? "",
    tool_calls: each(tool_calls ?? [], (call) => ({ id: call.id, ...call.function })),
    tool_call_id,
  };
}

function functionOf(tool: Tool): object {
  if ((tool.function as { strict?: boolean })?.strict) throw unenforced();
  return tool.function;
}

function unenforced(): SnugfitError {
  return new SnugfitError("unsupported", "a browser cannot enforce tool calls\n  leave out `tool_choice` and `strict`");
}
