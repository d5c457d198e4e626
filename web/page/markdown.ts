/** Markdown as elements. `marked` only cuts the text into tokens: HTML in it stays text, and no image is fetched. */

import { Lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { copyButton, make } from "./dom.ts";

function all(tokens: Token[] = []): (Node | string)[] {
  return tokens.flatMap((token) => render(token as MarkedToken));
}

function render(token: MarkedToken): Node | string | (Node | string)[] {
  switch (token.type) {
    case "paragraph":
      return make("p", {}, ...all(token.tokens));
    case "heading":
      // The page's own headings come first.
      return make((["h2", "h3"] as const)[token.depth - 1] ?? "h4", {}, ...all(token.tokens));
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return make(token.type, {}, ...all(token.tokens));
    case "hr":
    case "br":
      return make(token.type);
    case "code": {
      const head = make(
        "figcaption",
        {},
        make("span", {}, token.lang ?? ""),
        copyButton(() => token.text),
      );
      return make("figure", {}, head, make("pre", { tabIndex: 0 }, make("code", {}, token.text)));
    }
    case "codespan":
      return make("code", {}, token.text);
    case "list": {
      const items = token.items.map((item) => make("li", {}, ...all(item.tokens)));
      return token.ordered ? make("ol", { start: Number(token.start) }, ...items) : make("ul", {}, ...items);
    }
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table": {
      const body = make("tbody", {}, ...token.rows.map((cells) => row("td", cells)));
      const table = make("table", {}, make("thead", {}, row("th", token.header)), body);
      return make("div", { className: "wide" }, table);
    }
    case "link":
    case "image": {
      const label = token.type === "link" ? all(token.tokens) : [token.text || token.href];
      const link = { href: token.href, title: token.href, target: "_blank", rel: "noopener noreferrer" };
      return /^(https?:\/\/|mailto:)/i.test(token.href) ? make("a", link, ...label) : token.raw;
    }
    case "text":
      return token.tokens ? all(token.tokens) : token.text;
    case "escape":
      return token.text;
    case "html":
      return token.block ? make("p", { className: "plain" }, token.raw.trimEnd()) : token.raw;
    case "space":
    case "def":
      return [];
    default:
      return token.raw;
  }
}

function row(tag: "th" | "td", cells: Tokens.TableCell[]): HTMLElement {
  return make("tr", {}, ...cells.map(({ align, tokens }) => make(tag, { className: align ?? "" }, ...all(tokens))));
}

/** A text that grows. Blocks that are finished keep their elements, and so any selection in them. */
export class Markdown {
  readonly element = make("div", { className: "markdown" });
  text = "";
  private shown: string[] = [];

  draw(): void {
    try {
      const blocks = Lexer.lex(this.text, { gfm: true, breaks: true }).filter(({ type }) => type !== "space");
      const changed = blocks.findIndex(({ raw }, at) => raw !== this.shown[at]);
      const kept = changed < 0 ? blocks.length : changed;
      while (this.element.children.length > kept) this.element.lastElementChild?.remove();
      this.element.append(...blocks.slice(kept).map((block) => make("div", {}, ...all([block]))));
      this.shown = blocks.map(({ raw }) => raw);
    } catch {
      // Nesting that is deep enough overflows the stack.
      this.element.replaceChildren(make("p", { className: "plain" }, this.text));
      this.shown = [];
    }
  }
}
