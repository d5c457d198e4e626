/** A plan as a bar, with its legend. */

import type { Plan, Use } from "snugfit";
import { find, make } from "./dom.ts";

const LABELS: Record<Use, string> = {
  weights: "Weights",
  cache: "KV cache",
  state: "State",
  scratch: "Scratch",
  staging: "Staging",
  reserve: "Driver reserve",
};

export function bytes(count: number): string {
  const unit = Math.min(3, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  const value = count / 1024 ** unit;
  return `${Number(value.toFixed(value >= 100 ? 0 : unit === 3 ? 2 : 1))} ${["B", "KiB", "MiB", "GiB"][unit]}`;
}

export function drawPlan({ device, fits, context }: Plan): void {
  const { total, budget } = device;
  const uses = (Object.keys(LABELS) as Use[]).filter((use) => device[use] > 0);
  const part = (className: string, size: number) => {
    const element = make("span", { className });
    element.style.width = `${(100 * size) / Math.max(total, budget)}%`;
    return element;
  };
  const spare = `${bytes(Math.abs(budget - total))} ${fits ? "to spare" : "too much"}`;
  const bar = find("#bar");
  bar.replaceChildren(...uses.map((use) => part(use, device[use])), ...(fits ? [] : [part("over", total - budget)]));
  bar.ariaLabel = `${bytes(total)} of a budget of ${bytes(budget)}`;
  find("#verdict").replaceChildren(
    make("b", { className: fits ? "good" : "bad" }, fits ? "Fits" : "Does not fit"),
    make("span", {}, `${bytes(total)} of ${bytes(budget)}, ${spare}`),
  );
  const entry = (use: Use) => {
    const label = use === "cache" ? `${LABELS.cache}, ${context.toLocaleString("en")} tokens` : LABELS[use];
    return make("div", {}, make("dt", {}, make("i", { className: use }), label), make("dd", {}, bytes(device[use])));
  };
  find("#legend").replaceChildren(...uses.map(entry));
}
