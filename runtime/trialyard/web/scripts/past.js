// Past jobs and usage. Both read the whole history, so they are asked for seldom, and only while they are in view.

const PAST_JOBS = 20;
actions.morePast = (wanted) => view.set({ count: wanted });

// Returns a function that asks again at once.
function followWhileInView(section, pathNow, said, draw) {
  let isInView = false;
  const again = repeat(10, async () => {
    if (!isInView) return;
    const found = await ask(pathNow()).catch((error) => error);
    if (found instanceof Error) fill(said, problemOf(found));
    else draw(found);
  });
  new IntersectionObserver((entries) => (isInView = entries.at(-1).isIntersecting) && again(), {
    rootMargin: "600px",
  }).observe(section);
  return again;
}

const pastPath = () =>
  `api/past-jobs?${new URLSearchParams({ search: view.get("past").trim(), count: view.get("count") || PAST_JOBS })}`;
const askForPastJobs = followWhileInView(
  byId("past"),
  pastPath,
  byId("past-note"),
  ({ jobs, left_out: leftOut, most }) => {
    fill(byId("past-jobs"), jobs.length && jobTable(jobs));
    fill(
      byId("past-note"),
      !jobs.length && (view.get("past") ? "None matches." : "None has ended yet."),
      leftOut && `Left out: ${plural(leftOut, "earlier job")}. `,
      leftOut &&
        (jobs.length < most
          ? button("morePast", 2 * jobs.length, {}, "Show more")
          : "Search for them, or run trialyard jobs --all."),
    );
  },
);

const usagePath = () =>
  `api/usage?${new URLSearchParams({ by: view.get("by") || "user", days: view.get("days") || 7 })}`;
const askForUsage = followWhileInView(
  byId("usage"),
  usagePath,
  byId("usage-note"),
  ({ entries, left_out: leftOut, is_estimate: isEstimate, damaged }) => {
    const hours = (value) => html("td", "", value === null ? "–" : value && value < 0.01 ? "<0.01" : count(value));
    const rows = entries.map((each) =>
      html(
        "tr",
        "",
        html("td", "wraps", each.id ? link(jobHref(each.id), each.name) : each.name),
        [each.cpu_hours, each.gpu_hours, each.gpu_hours_used].map(hours),
      ),
    );
    fill(byId("usage-table"), rows.length && tableOf(["", "CPU h", "GPU h", "GPU h used"], rows));
    fill(
      byId("usage-note"),
      sentences(
        !rows.length && "Nothing was held in this period.",
        leftOut && `Left out: the ${count(leftOut)} smallest; trialyard usage lists all.`,
        isEstimate && "The start of the period is an estimate.",
        damaged && `Left out: ${plural(damaged, "damaged record")}.`,
      ),
    );
  },
);
