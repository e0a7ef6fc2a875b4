// Asks the server for JSON, with the token if there is one.

/** A failure of the connection, not of one run. The banner reports it, and the page keeps what it has. */
export class NoAccess extends Error {}

export class Unauthorized extends NoAccess {}

/** The server has not answered, or a proxy has answered in its place. */
export class Unreachable extends NoAccess {}

/** @type {(token: string) => void} */
export const setToken = (token) => sessionStorage.setItem("token", token);

/** @type {(path: string, query?: Record<string, any>, seconds?: number) => Promise<any>} */
export async function ask(path, query = {}, seconds = 120) {
  const token = sessionStorage.getItem("token")?.replace(/[^!-~]/g, "");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const signal = AbortSignal.timeout(1000 * seconds);
  const unreachable = () => Promise.reject(new Unreachable());
  const url = `api/${path}?${new URLSearchParams(query)}`;
  const response = await fetch(url, { headers, signal }).catch(unreachable);
  const text = await response.text().catch(unreachable);
  if (response.status === 401) throw new Unauthorized(token ? "The token is wrong." : "");
  if (response.status >= 502) throw new Unreachable();
  if (!response.ok) throw new Error(text);
  return JSON.parse(text);
}
