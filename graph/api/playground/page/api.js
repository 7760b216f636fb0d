// HTTP and SSE requests to the server. The user is asked for an API key only after a 401.

let key = "";
let asking;
export const hasKey = () => Boolean(key);

function askForKey() {
  const dialog = document.getElementById("key");
  dialog.querySelector(".hint").textContent = key ? "The server refused that key." : "It is kept until you leave this page.";
  dialog.returnValue = dialog.querySelector("input").value = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = resolve)).then(() => {
    asking = undefined;
    if (!dialog.returnValue) throw new Error("This server needs an API key.");
    key = dialog.querySelector("input").value.trim();
  });
}

export async function call(path, { body, method = body ? "POST" : "GET", signal, ask = true } = {}) {
  for (;;) {
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    const reply = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(throwConnectionLost);
    if (reply.ok) return reply;
    if (reply.status !== 401 || !ask) {
      const { error } = await reply.json().catch(() => ({}));
      throw failure(error ?? { message: `The server answered with status ${reply.status}.` });
    }
    await (asking ??= askForKey());
  }
}

export const json = async (path, options) => (await call(path, options)).json();
export const failure = ({ message, param }) => Object.assign(new Error(message), { param });

export function throwConnectionLost(error) {
  throw error?.name === "AbortError" ? error : new Error("The connection to the server was lost. Is it still running?");
}

export async function* events(path, body, signal) {
  const reader = (await call(path, { body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read().catch(throwConnectionLost)).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}
