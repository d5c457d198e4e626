/** The page builds its elements from tags that it names and from text nodes, so no text can become markup. */

export function make<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  properties: Partial<Omit<HTMLElementTagNameMap[Tag], "innerHTML" | "outerHTML">> = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function find<Kind extends HTMLElement = HTMLElement>(selector: string): Kind {
  return document.querySelector(selector) as Kind;
}

export function sentence(text: string): string {
  return `${text.replace(/^[a-z]+ /, (word) => word.charAt(0).toUpperCase() + word.slice(1))}.`;
}

/** An error's two lines: what happened, and what to do. */
export function partsOf(error: unknown): [string, string] {
  const [what = "", ...remedy] = (error instanceof Error ? error.message : String(error)).split("\n");
  return [what, remedy.join(" ").trim()];
}

export function problem(error: unknown): HTMLElement {
  let [what, remedy] = partsOf(error);
  // The engine's own remedy names an option that a visitor does not see.
  if ((error as { code?: string })?.code === "prompt_too_long") {
    remedy = "shorten the message, start a new chat, or load the model with more context";
  }
  const advice = remedy ? [make("p", {}, sentence(remedy))] : [];
  return make("div", { className: "problem", role: "alert" }, make("b", {}, sentence(what)), ...advice);
}

export function copyButton(text: () => string): HTMLButtonElement {
  const button = make("button", { type: "button", className: "copy" }, "Copy");
  // The clipboard is missing on a page that is not secure, such as a server's on the local network.
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => button.replaceChildren("Copy"), 1500);
  };
  return button;
}
