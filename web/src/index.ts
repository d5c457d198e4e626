export { listCached, removeCached } from "./cache.js";
export type { Engine } from "./engine.js";
export { type ErrorCode, type ErrorDetails, SnugfitError } from "./error.js";
export { gpu } from "./gpu.js";
export { load, type Model, open, plan } from "./model.js";
export type * from "./types.js";
