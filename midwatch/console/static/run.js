// Follows a live run: appends its output, and redraws the parts marked `data-live`.

const POLL_MS = 1000;
const REDRAW_MS = 5000;
const MAX_CHARACTERS = 500_000;

const output = document.getElementById("output");
const stamp = () => document.getElementById("summary").dataset.stamp;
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
  const reply = await fetch(address);
  if (reply.redirected) location.reload(); // The session has ended.
  if (!reply.ok) throw new Error(reply.statusText);
  return reply;
}

async function redraw(changed) {
  const page = new DOMParser().parseFromString(await (await get(location.href)).text(), "text/html");
  // A button must not move or lose the focus under someone's hand, unless the run has moved on.
  const gates = (root) => [...root.querySelectorAll(".gate form")].map((form) => form.getAttribute("action")).join();
  changed ||= gates(page) !== gates(document);
  for (const part of document.querySelectorAll("[data-live]")) {
    const inUse = part.id === "summary" || part.contains(document.activeElement);
    if (part.querySelector(":popover-open") || (inUse && !changed)) continue;
    part.replaceWith(page.getElementById(part.id));
  }
  document.title = page.title;
}

async function follow() {
  let { end, attempt } = output.dataset;
  let drawn = Date.now();
  for (;;) {
    try {
      const address = new URL(output.dataset.news, location.href);
      address.searchParams.set("offset", end);
      address.searchParams.set("attempt", attempt);
      const news = await (await get(address)).json();
      const skipped = news.start > end ? [{ stream: "note", text: "Some output is only in the download." }] : [];
      append([...skipped, ...news.pieces]);
      ({ end, attempt } = news);
      if (news.stamp !== stamp() || Date.now() - drawn > REDRAW_MS) {
        await redraw(news.stamp !== stamp());
        drawn = Date.now();
      }
      if (news.finished && news.stamp === stamp()) return;
    } catch {
      await pause(REDRAW_MS); // The server may be restarting.
    }
    do await pause(POLL_MS);
    while (document.hidden);
  }
}

if ("tail" in output.dataset) output.scrollTop = output.scrollHeight;
if (output.dataset.news) follow();
