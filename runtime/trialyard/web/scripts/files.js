// Logs and files, which only their job's owner and admins may read.

const LOG_CHARACTERS = 500000;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[ -/]*[@-~]/g;
const signInFirst = (title) => [
  heading(title),
  html("p", "", "Only the job's owner and admins see this, once they have signed in. ", signInButton()),
];

// As a terminal would leave it: without colours, and with only the last state of a progress bar.
const asPrinted = (text) =>
  text
    .replace(TERMINAL_CODES, "")
    .split("\n")
    .map((line) => line.replace(/\r+$/, "").split("\r").at(-1))
    .join("\n");

function followLog(section, path) {
  const pre = html("pre", { class: "code log", tabindex: 0, "aria-label": "Log" }),
    said = note();
  const download = link(`${ROOT}${path}?download`, "Download");
  section.hidden = false;
  section.replaceChildren(heading("Log", said, html("span", "tools", download)), pre);
  let offset = 0,
    text = "",
    isCut = false;
  repeat(1, async () => {
    const found = await ask(`${path}?offset=${offset}`).catch((error) => error);
    if (found instanceof Error) return fill(said, problemOf(found));
    if (found.start !== offset) [text, isCut] = ["", found.start > 0];
    isCut ||= text.length + found.text.length > LOG_CHARACTERS;
    [text, offset] = [(text + found.text).slice(-LOG_CHARACTERS), found.end];
    fill(
      said,
      !text
        ? "Nothing has been printed."
        : isCut
          ? `Only the end of ${bytes(offset)} is shown.`
          : "It follows new lines while it is scrolled to the end.",
    );
    download.hidden = pre.hidden = !text;
    if (!found.text) return;
    const isAtEnd = pre.scrollHeight - pre.scrollTop - pre.clientHeight < 24,
      printed = asPrinted(text),
      before = pre.textContent;
    // Appending leaves a selection alone.
    if (printed.startsWith(before)) pre.append(printed.slice(before.length));
    else pre.textContent = printed;
    if (isAtEnd) pre.scrollTop = pre.scrollHeight;
  });
}

function followFiles(section, path) {
  repeat(3, async () => {
    const found = await ask(`${path}/files`).catch((error) => error);
    if (found instanceof Error) return found instanceof Refusal && show(section, heading("Files", note(found.message)));
    const rows = found.files.map(({ name, quoted, bytes: size }) =>
      html(
        "tr",
        { "data-key": quoted },
        html("td", "wraps", size === null ? name : link(`${ROOT}${path}/file?name=${quoted}`, name)),
        html("td", "", size === null ? "a link, which is not followed" : bytes(size)),
      ),
    );
    const said = sentences(
      "What an attempt writes arrives when it ends, and a checkpoint at once.",
      found.has_more && `Only the first ${count(rows.length)} are listed; trialyard pull fetches all.`,
    );
    show(
      section,
      heading("Files", note(said)),
      rows.length && html("div", "scrolls", html("table", "", tableOf(["File", "Size"], rows))),
    );
  });
}
