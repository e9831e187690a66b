// Calls the JSON API. The token goes in a header and never in a cookie, so no other site can borrow it.

const TOKEN_KEY = "rescind-token";
const READ_TIMEOUT_MS = 45_000;

export class ApiError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

// The token is forgotten with the last tab. A new tab asks the open ones for it.
const tabs = new BroadcastChannel(TOKEN_KEY);

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  /** @param {string | null} value */
  set: (value) => (value ? sessionStorage.setItem(TOKEN_KEY, value) : sessionStorage.removeItem(TOKEN_KEY)),
  signOut() {
    token.set(null);
    tabs.postMessage({ token: null });
  },
  /** @param {() => void} onChange */
  shareBetweenTabs(onChange) {
    tabs.onmessage = ({ data }) => {
      if (data === "ask") {
        if (token.get()) tabs.postMessage({ token: token.get() });
      } else if (!data.token || !token.get()) {
        token.set(data.token);
        onChange();
      }
    };
    if (!token.get()) tabs.postMessage("ask");
  },
};

/**
 * @template T
 * @param {string} path
 * @param {Record<string, string>} query
 * @returns {Promise<T>}
 */
export function get(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return call(given.size ? `${path}?${given}` : path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
}

/**
 * @template T
 * @param {string} path
 * @param {object} body
 * @returns {Promise<T>}
 */
export function post(path, body) {
  return call(path, { method: "POST", body: JSON.stringify(body) });
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function call(path, options) {
  const secret = token.get() ?? "";
  if (!/^[ -~]+$/.test(secret)) throw new ApiError("unauthorized", "That is not a token.");
  const headers = { authorization: `Bearer ${secret}`, "content-type": "application/json" };
  const response = await fetch(`api/v1/${path}`, { ...options, headers }).catch(() => {
    throw new ApiError("unreachable", "This node does not answer.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new ApiError(body?.code ?? "unreachable", body?.message ?? `The answer was HTTP ${response.status}.`);
}

/** @param {unknown} thrown */
export function asApiError(thrown) {
  return thrown instanceof ApiError ? thrown : new ApiError("internal", String(thrown));
}
