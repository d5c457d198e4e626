import { SnugfitError } from "./error.js";
import type { Gpu } from "./types.js";

const GIB = 2 ** 30;

/** What the core's planner needs besides the limits, which it asks for itself. */
export interface Traits {
  name: string;
  kind: "discrete" | "unified" | "integrated" | "software";
  integer_dot: boolean;
}

export async function traits(): Promise<Traits> {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    const message = !isSecureContext
      ? "WebGPU needs a secure page\n  open this one through https:// or http://localhost"
      : navigator.gpu
        ? "this browser has WebGPU, but offers no GPU\n  turn on its graphics acceleration, or update the GPU's driver"
        : "this browser has no WebGPU\n  use a recent Chrome, Edge, Safari or Firefox";
    throw new SnugfitError("no_webgpu", message);
  }
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  // Only NVIDIA's are sure to be discrete. Taking others as integrated merely keeps their submissions short.
  const kind = vendor === "nvidia" ? "discrete" : vendor === "apple" ? "unified" : "integrated";
  return {
    name:
      description ||
      `${vendor} ${architecture}`.trim().replace(/nvidia|amd|\b\w/g, (each) => each.toUpperCase()) ||
      "the GPU",
    kind: isFallbackAdapter ? "software" : kind,
    // Elsewhere the instruction is imitated, and slower than floats.
    integer_dot:
      ["nvidia", "amd", "intel"].includes(vendor) &&
      navigator.gpu.wgslLanguageFeatures.has("packed_4x8_integer_dot_product"),
  };
}

export function defaultMemory(): number {
  // Only Chromium tells. An iPad calls itself a Mac, but has a touch screen; it ends a page at about 1.5 GB.
  const { deviceMemory = 8, userAgent, maxTouchPoints } = navigator as Navigator & { deviceMemory?: number };
  const mobile = /Android|iPhone|iPad|Mobile/.test(userAgent) || (userAgent.includes("Mac") && maxTouchPoints > 1);
  return Math.min(deviceMemory / 2, mobile ? 1.25 : 4) * GIB;
}

/** The GPU that models would run on. Throws `no_webgpu`, with what to do, if there is none. */
export async function gpu(): Promise<Gpu> {
  const { name, kind } = await traits();
  return { name, software: kind === "software", memory: defaultMemory() };
}
