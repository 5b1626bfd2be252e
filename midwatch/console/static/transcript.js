// Loads a run's conversation, and appends to it while the run lasts.

const POLL_MS = 1000;
const RETRY_MS = 5000;
const MAX_ENTRIES = 2000; // The full page has the earlier ones.

const section = document.getElementById("transcript");
const list = section.querySelector("ol");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function append(html) {
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 24;
  list.insertAdjacentHTML("beforeend", html); // The server has escaped the run's text.
  while (list.children.length > MAX_ENTRIES) list.firstElementChild.remove();
  section.hidden = !list.children.length;
  if (atEnd && "tail" in section.dataset) list.scrollTop = list.scrollHeight;
}

async function follow() {
  const address = new URL(section.dataset.pollUrl, location.href);
  for (;;) {
    try {
      const reply = await fetch(address);
      if (reply.redirected || reply.status === 404) return;
      const { html, end, more, finished } = await reply.json();
      append(html);
      address.searchParams.set("after", end);
      if (finished) return;
      if (more) continue;
    } catch {
      await pause(RETRY_MS); // The server may be restarting.
    }
    do await pause(POLL_MS);
    while (document.hidden);
  }
}

follow();
