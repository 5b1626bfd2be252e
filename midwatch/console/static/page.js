// Progressive enhancements. Every page works without them.

// The server formats times in this browser's time zone, which it reads from a cookie.
const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
const knowsZone = () => document.cookie.split("; ").includes(`midwatch_zone=${zone}`);
if (zone && !knowsZone()) {
  document.cookie = `midwatch_zone=${zone}; path=/; max-age=31536000; samesite=lax`;
  const used = document.body.dataset.zone;
  if (used && used !== zone && knowsZone()) location.reload();
}

// Show a form's flash message once, and not again on a reload.
const address = new URL(location.href);
for (const name of ["done", "notice"]) address.searchParams.delete(name);
// A review's address names the revision that was read, so that coming back to it shows any change.
const review = document.querySelector("[data-digest]");
if (review) address.searchParams.set("seen", review.dataset.digest);
if (address.href !== location.href) history.replaceState(null, "", address);

// A browser escapes quotes in the name of an uploaded file, in a way that cannot be reversed.
for (const input of document.querySelectorAll("input[type=file]")) {
  input.form.addEventListener("formdata", ({ formData }) => {
    for (const file of input.files) formData.append("name", file.name);
  });
  input.addEventListener("change", () => {
    const size = [...input.files].reduce((sum, file) => sum + file.size, 0);
    input.setCustomValidity(size > input.dataset.maxBytes ? "These files are too large for one upload." : "");
  });
}

// A dry run is out of date once its form has been edited.
for (const part of document.querySelectorAll("[data-counted-from]")) {
  document.getElementById(part.dataset.countedFrom).addEventListener("input", () => (part.inert = true));
}

for (const dialog of document.querySelectorAll("dialog[data-modal]")) {
  dialog.removeAttribute("open");
  dialog.showModal();
  dialog.addEventListener("close", () => location.assign(dialog.dataset.modal));
}

for (const link of document.querySelectorAll("[data-back]")) {
  link.addEventListener("click", (event) => {
    if (!document.referrer.startsWith(`${location.origin}/`)) return;
    event.preventDefault();
    history.back();
  });
}

// While something on the page is under way, redraw the parts that are marked `data-live`.
while (document.querySelector("[data-under-way]")) {
  await new Promise((resolve) => setTimeout(resolve, 2000));
  if (document.hidden || document.querySelector(":popover-open")) continue;
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(15_000) }).catch(() => null);
  const html = reply?.ok ? await reply.text().catch(() => null) : null;
  if (reply?.redirected) location.reload(); // The session has ended.
  document.getElementById("offline").hidden = html !== null;
  if (html === null || document.querySelector(":popover-open")) continue;
  const page = new DOMParser().parseFromString(html, "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && fresh.textContent !== part.textContent) part.replaceWith(fresh);
  }
}
