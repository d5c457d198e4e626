/** From OpenAI's requests to the core's. The core checks the types, and refuses a field that it does not know. */

import { SnugfitError } from "./error.js";
import type { ChatRequest, CompletionRequest, Message, ResponseFormat, Sampling } from "./types.js";

export interface CoreRequest {
  input: object;
  settings: object;
}

export function chatRequest(request: ChatRequest): CoreRequest {
  const { messages, tools, tool_choice, logprobs, top_logprobs, ...sampling } = { ...request };
  if (top_logprobs && !logprobs) throw invalid("`top_logprobs` needs `logprobs`", "set that to true");
  const choice = tool_choice instanceof Object ? { function: tool_choice.function?.name ?? null } : tool_choice;
  const offer = choice === "none" ? {} : { tools: each(tools, (tool) => tool.function), tool_choice: choice };
  return {
    input: { messages: each(messages, messageOf) },
    settings: { ...settingsOf(sampling), ...offer, logprobs: logprobs ? (top_logprobs ?? 0) : null },
  };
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
  const { response_format: _format, regex: _regex, grammar: _grammar, ...plain } = rest;
  const max_tokens = max_completion_tokens ?? rest.max_tokens;
  return { ...plain, max_tokens, stop: [stop ?? []].flat(), constraint: constraintOf(rest) };
}

function constraintOf(sampling: Sampling): unknown {
  const { response_format, regex, grammar } = sampling;
  // The core knows this name, and so would not refuse it.
  if ("constraint" in sampling)
    throw invalid("unknown field `constraint`", "give `response_format`, `regex` or `grammar`");
  const all = [formatOf(response_format), regex != null && { regex }, grammar != null && { grammar }].filter(Boolean);
  if (all.length > 1) throw invalid("the request has more than one constraint", "give one format, regex or grammar");
  return all[0];
}

function formatOf(format: ResponseFormat | null | undefined): unknown {
  if (format == null) return undefined;
  const hasOnly = (...known: string[]) => Object.keys(format).every((key) => key === "type" || known.includes(key));
  if (format.type === "text" && hasOnly()) return undefined;
  if (format.type === "json_object" && hasOnly("schema")) {
    return format.schema == null ? format.type : { json_schema: format.schema };
  }
  if (format.type === "json_schema" && hasOnly("json_schema"))
    return { json_schema: format.json_schema?.schema ?? null };
  throw invalid("`response_format` has an unknown type or field", "compare with the package's types");
}

function invalid(cause: string, remedy: string): SnugfitError {
  return new SnugfitError("invalid", `${cause}\n  ${remedy}`);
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
