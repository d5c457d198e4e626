/** The core's log probabilities, in OpenAI's two shapes. */

import type { ChatLogprobs, CompletionLogprobs, TokenLogprob } from "./types.js";

type Spelled = Omit<TokenLogprob, "token">;

/** A token of the reply, and the likeliest ones in its place. */
export interface Scored {
  taken: Spelled;
  top: Spelled[];
}

function named(each: Spelled): TokenLogprob {
  return { token: new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(each.bytes)), ...each };
}

export function chatLogprobs(scores: Scored[]): ChatLogprobs {
  return {
    content: scores.map(({ taken, top }) => ({ ...named(taken), top_logprobs: top.map(named) })),
    refusal: null,
  };
}

export function completionLogprobs(scores: Scored[]): CompletionLogprobs {
  // Where two tokens read alike, the likelier one is written last.
  const likeliest = ({ taken, top }: Scored) => [...top, taken].reverse().map(named);
  return {
    tokens: scores.map(({ taken }) => named(taken).token),
    token_logprobs: scores.map(({ taken }) => taken.logprob),
    top_logprobs: scores.map((each) =>
      Object.fromEntries(likeliest(each).map(({ token, logprob }) => [token, logprob])),
    ),
  };
}
