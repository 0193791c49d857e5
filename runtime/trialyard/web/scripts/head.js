// Talking to the head: asking again and again, saying when it does not answer, and signing in.

const ROOT = location.pathname.replace(/jobs\/[^/]+(\/trials\/[^/]+)?$/, "");
const SILENT_MS = 2000,
  GIVE_UP_MS = 30000;
const jobHref = (id) => `${ROOT}jobs/${id}`;

// The head has answered, and its answer is no.
class Refusal extends Error {}
// The head could not be reached, or did not answer in time.
class Silence extends Error {}

async function ask(path, body) {
  const change = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  let answer, text;
  try {
    answer = await fetch(ROOT + path, { signal: AbortSignal.timeout(GIVE_UP_MS), ...change });
    text = await answer.text();
  } catch {
    throw new Silence();
  }
  if (answer.ok) return JSON.parse(text);
  // Those above 500 come from a proxy in front of the head, when the head is away.
  throw answer.status > 500 ? new Silence() : Object.assign(new Refusal(text), { status: answer.status });
}

const problemOf = (error) => (error instanceof Refusal ? error.message : "The manager does not answer.");

// Calls `step` again and again while the tab is in view, at once if it returns true. The result asks for a call now.
function repeat(seconds, step) {
  let timer,
    isBusy = false,
    isDue = false;
  async function run() {
    if (isBusy) return (isDue = true);
    clearTimeout(timer);
    [isBusy, isDue] = [true, false];
    try {
      if (await step()) isDue = true;
    } finally {
      isBusy = false;
      timer = setTimeout(() => document.hidden || run(), isDue ? 0 : 1000 * seconds);
    }
  }
  document.addEventListener("visibilitychange", () => document.hidden || run());
  run();
  return run;
}

// As `repeat`, for the one question of a page that tells whether the manager is there.
function follow(pathNow, draw, onRefusal = () => {}) {
  let heard = null;
  function showLink(problem) {
    document.body.classList.toggle("stale", Boolean(problem));
    byId("link").className = problem ? "failed" : "running";
    fill(byId("link"), problem || "● live");
  }
  const showSilence = () =>
    showLink(sentences("The manager does not answer.", heard && `This is how things stood at ${clock(heard)}.`));
  return repeat(1, async () => {
    const timer = setTimeout(showSilence, SILENT_MS);
    const found = await ask(pathNow()).catch((error) => error);
    clearTimeout(timer);
    if (found.status === 401)
      return showLink("Your key or sign-in no longer holds. Open the link in trialyard status, or sign in.");
    if (found instanceof Silence) return showSilence();
    heard = Date.now() / 1000;
    showLink("");
    if (found instanceof Error) onRefusal(found.message);
    else draw(found);
  });
}

const signInButton = () => button("signIn", "", {}, "Sign in");

async function showSession() {
  const { name, is_signed_in: isSignedIn } = await ask("api/session").catch(() => ({}));
  fill(
    byId("session"),
    isSignedIn ? [note(`${name} `), button("signOut", "", {}, "Sign out")] : [note("read-only "), signInButton()],
  );
}

actions.signIn = () => byId("sign-in").showModal();
actions.closeDialog = (_, element) => element.closest("dialog").close();
actions.signOut = () => ask("api/sign-out", {}).then(() => location.reload());

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    await ask("api/sign-in", { token: byId("token").value });
    location.reload();
  } catch (error) {
    fill(byId("sign-in-problem"), problemOf(error));
  }
});

// The cookie has taken over, so the key need not stay in the address bar.
history.replaceState(null, "", location.pathname + location.hash);
byId("home").href = ROOT;
