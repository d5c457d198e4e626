import type { ChatChunk, Usage } from "snugfit";
import { copyButton, make } from "./dom.ts";
import { Markdown } from "./markdown.ts";

/** One answer as it streams in: its reasoning, folded; its text; and how fast it came. */
export class Reply {
  private readonly answer = new Markdown();
  private readonly reasoning = new Markdown();
  private readonly summary = make("summary", {}, "Thinking…");
  private readonly fold = make("details", { hidden: true }, this.summary, this.reasoning.element);
  private readonly figures = make("span", { className: "figures" }, "Reading…");
  private readonly footer = make("footer", {}, this.figures);
  readonly element = make(
    "article",
    { className: "reply", ariaBusy: "true" },
    this.fold,
    this.answer.element,
    this.footer,
  );

  private readonly asked = performance.now();
  /** When the first and the latest piece came, and the last piece of reasoning. */
  private first = 0;
  private last = 0;
  private thought = 0;
  private pieces = 0;
  private usage: Usage | undefined;
  private full = false;

  get text(): string {
    return this.answer.text;
  }

  reading(done: number, total: number): void {
    this.figures.textContent = `Reading… ${done} of ${total} tokens`;
  }

  /** A server's last chunk has the usage, and no choice. */
  add({ choices: [choice], usage }: ChatChunk): void {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    this.usage = usage ?? this.usage;
    this.full ||= choice?.finish_reason === "length";
    if (!content && !reasoning) return;
    this.answer.text += content ?? "";
    this.reasoning.text += reasoning ?? "";
    this.last = performance.now();
    this.first ||= this.last;
    if (reasoning) this.thought = this.last;
    this.pieces++;
  }

  draw(): void {
    this.answer.draw();
    this.reasoning.draw();
    this.fold.hidden = !this.reasoning.text.trim();
    if (this.text || !this.element.ariaBusy) {
      this.summary.textContent = `Thought for ${Math.max(1, Math.round((this.thought - this.first) / 1000))} s`;
    }
    if (this.pieces > 0) this.figures.textContent = this.speed().join(" · ");
  }

  finish(stopped: boolean): void {
    this.element.ariaBusy = null;
    this.draw();
    const ending = stopped ? ["Stopped"] : this.full ? ["Cut off at the token limit"] : [];
    this.figures.textContent = [...ending, ...this.speed()].join(" · ");
    if (this.text) this.footer.append(copyButton(() => this.text));
  }

  private speed(): string[] {
    if (this.pieces === 0) return [];
    const tokens = this.usage?.completion_tokens ?? this.pieces;
    // The token that ends a turn has no text, and came after the latest piece.
    const timed = Math.max(this.pieces, tokens - 1) - 1;
    const rate = (1000 * timed) / (this.last - this.first);
    return [
      ...(Number.isFinite(rate) ? [`${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`] : []),
      tokens === 1 ? "1 token" : `${tokens} tokens`,
      `first after ${((this.first - this.asked) / 1000).toFixed(1)} s`,
    ];
  }
}
