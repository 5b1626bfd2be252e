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
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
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
