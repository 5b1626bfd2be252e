// Follows a live run: appends its output, and redraws the parts marked `data-live`.

const POLL_MS = 1000;
const REDRAW_MS = 5000;
const TIMEOUT_MS = 15_000;
const MAX_CHARACTERS = 500_000;

const output = document.getElementById("output");
const stateKey = () => document.getElementById("summary").dataset.stateKey;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function append(pieces) {
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 24;
  for (const { stream, text } of pieces) {
    output.append(Object.assign(document.createElement("span"), { className: stream, textContent: text }));
  }
  let excess = output.textContent.length - MAX_CHARACTERS;
  while (excess > 0) {
    excess -= output.firstChild.textContent.length;
    output.firstChild.remove();
  }
  if (atEnd) output.scrollTop = output.scrollHeight;
}

async function get(address) {
  const reply = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.redirected) location.reload(); // The session has ended.
  if (!reply.ok) throw new Error(reply.statusText);
  return reply;
}

async function redraw(changed) {
  const page = new DOMParser().parseFromString(await (await get(location.href)).text(), "text/html");
  // What a form reported was about the state before.
  if (changed) document.querySelectorAll(".done[role=status]").forEach((message) => message.remove());
  // A button must not move or lose the focus while in use, unless the run's state has changed.
  for (const part of document.querySelectorAll("[data-live]")) {
    const inUse = part.id === "summary" || part.contains(document.activeElement);
    // A gate's dialog is out of date once the state has changed. Others may hold typed text.
    if (part.querySelector(":popover-open:not(.gate *)") || (inUse && !changed)) continue;
    part.replaceWith(page.getElementById(part.id));
  }
  document.title = page.title;
}

function showOffline(since) {
  const banner = document.getElementById("offline");
  banner.hidden = !since;
  document.body.classList.toggle("offline", !!since);
  const text = since ? `Midwatch does not answer. This is the run as of ${since.toLocaleTimeString("en-GB")}; trying again.` : "";
  if (banner.textContent !== text) banner.textContent = text;
}

async function follow() {
  let { end, attempt } = output.dataset;
  let drawn = Date.now();
  let heard = new Date();
  for (;;) {
    try {
      const address = new URL(output.dataset.pollUrl, location.href);
      address.searchParams.set("offset", end);
      address.searchParams.set("attempt", attempt);
      const update = await (await get(address)).json();
      heard = new Date();
      showOffline(null);
      const skipped = update.start > end ? [{ stream: "note", text: "Some output is only in the download." }] : [];
      append([...skipped, ...update.pieces]);
      ({ end, attempt } = update);
      if (update.state_key !== stateKey() || (stateKey().startsWith("running") && Date.now() - drawn > REDRAW_MS)) {
        await redraw(update.state_key !== stateKey());
        drawn = Date.now();
      }
      if (update.finished && stateKey() === "over") return;
    } catch {
      showOffline(heard);
      await pause(REDRAW_MS); // The server may be restarting.
    }
    do await pause(POLL_MS);
    while (document.hidden);
  }
}

if ("tail" in output.dataset) output.scrollTop = output.scrollHeight;
if (output.dataset.pollUrl) follow();
