// The status page. It polls `v1/status`, which the daemon answers from memory, and draws everything from the reply.
//
// Three other requests reach storage, so none of them is polled:
// - The warehouse is listed when the page is loaded or returned to, after a restart of the daemon, and on request.
// - A table is opened when someone chooses it.
// - The chosen table's rows are counted when they have changed, unless its description tells their number.
//
// Everything from the daemon enters the page as text nodes. The page's policy forbids the ways to parse markup.

const REFRESH_MS = 2000;
const STATUS_TIMEOUT_MS = 5000;
const STORAGE_TIMEOUT_MS = 120000;
const LISTING_FRESH_MS = 30000;
const HISTORY_LENGTH = 60;
const TROUBLES_SHOWN_MAX = 3;
const NAMES_SHOWN_MAX = 5;
// A list of at most this many tables starts with the details of one. In a longer list they would be in the way.
const SHORT_LIST_MAX = 5;
// Counting reads the table's keys, so a larger table is counted only on request.
const COUNTED_ROWS_MAX = 1000000;
// A table's full name has a dot, so this fragment chooses none.
const NO_CHOICE = "#none";

// The last reply to `v1/status`, when it came, and why the request after it failed, if it did.
let latest = null;
let answeredAt = null;
let outage = null;
// The table whose details are shown, and the requests that have been made for it.
let choice = newChoice(nameInAddress());
const listing = { isUnderWay: false, endedAt: null, failure: null, retryMs: LISTING_FRESH_MS / 2 };
let lastSample = null;
let rateHistory = [];
let timer;
let round = 0;

function $(id) {
  return document.getElementById(id);
}

function sum(items, measure) {
  return items.reduce((total, item) => total + measure(item), 0);
}

// Formatting

function count(value) {
  return Math.round(value).toLocaleString("en");
}

function counted(value, noun) {
  return value === 1 ? `1 ${noun}` : `${count(value)} ${noun}s`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function clock(time) {
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleString();
}

// Spells a type as `rtd describe` does. A nested type comes as an object, and any other as its spelling.
function typeName(type) {
  if (typeof type === "string") return type;
  const root = type.type.replace(" NOT NULL", "");
  const constraint = type.type.slice(root.length);
  const members = type.fields
    ? type.fields.map((field) => `\`${field.name.replaceAll("`", "``")}\` ${typeName(field.type)}`)
    : [type.element, type.key, type.value].filter(Boolean).map(typeName);
  return `${root}<${members.join(", ")}>${constraint}`;
}

// Building blocks

// Children that are null, false or empty are left out, so that a part can be written as `condition && part`.
function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

function keyOf(node) {
  return node.dataset?.key || node.id;
}

// Makes the parent's children look like the given ones. It keeps every node that it can, since replacing or moving
// one would take the focus, the selection and a click that has begun. A child with a key is matched by that.
function fill(parent, children) {
  const wanted = new Set(children.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) && !wanted.has(keyOf(old))) old.remove();
  }
  let next = parent.firstChild;
  for (const child of children) {
    if (next?.nodeName === child.nodeName && keyOf(next) === keyOf(child)) {
      update(next, child);
      next = next.nextSibling;
    } else {
      parent.insertBefore(child, next);
    }
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    // The page's policy forbids setting a style as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  fill(old, [...fresh.childNodes]);
}

function say(id, text) {
  if ($(id).textContent !== (text ?? "")) $(id).textContent = text ?? "";
  $(id).hidden = !text;
}

function segments(parts, whole) {
  return parts.filter((part) => part.amount > 0).map((part) => {
    const segment = element("i", { class: part.kind, title: part.title });
    segment.style.width = `${(100 * part.amount) / whole}%`;
    return segment;
  });
}

function legend(parts) {
  return parts.map((part) => element("li", {}, element("i", { class: part.kind }), part.title));
}

// While the daemon does not answer, nothing can be said of any table or source.
function stateCell(text, tone) {
  const pill = element("span", { class: outage ? "pill" : `pill ${tone}` }, outage ? "unknown" : text);
  return element("td", { class: "state" }, pill);
}

// A narrow screen has no room for the table's head, and shows each cell's label instead.
function figureCells(tableId, figures) {
  const labels = [...$(tableId).tHead.rows[0].cells].slice(2).map((cell) => cell.textContent.trim());
  return labels.map((label, index) => {
    const attributes = { "data-label": label, class: figures ? "" : "blank" };
    return element("td", attributes, figures ? figures[index] : "–");
  });
}

function addressOf(name) {
  return `#${encodeURIComponent(name)}`;
}

// The daemon as a whole

// Each table that the daemon knows of, by name, with its figures if it is open and its problem if it has one.
// A problem whose name has no dot is that of a source without tables, which is shown among the sources.
function tablesOf(status) {
  const open = new Map(status.tables.map((table) => [table.name, table]));
  const known = new Map(status.known_tables.map((table) => [table.name, table]));
  const names = new Set([...known.keys(), ...Object.keys(status.problems).filter((name) => name.includes("."))]);
  const stale = new Set(status.sources.flatMap(staleTables));
  return [...names].sort().map((name) => ({
    name,
    figures: open.get(name),
    problem: problemOf(status.problems[name], known.get(name)?.unreadable),
    // Such a table can be read as ever, so it must not pass for one that cannot be opened.
    isStale: stale.has(name) && !known.get(name)?.unreadable,
  }));
}

function problemOf(problem, unreadable) {
  if (!problem || !unreadable) return problem ?? unreadable;
  return problem.includes(unreadable) ? problem : `${unreadable}; ${problem}`;
}

function staleTables(source) {
  const isUnderWay = ["copying", "following"].includes(source.state);
  return [...Object.keys(source.stale), ...(isUnderWay ? [] : source.tables)];
}

function isHeldUp(source) {
  return ["retrying", "stopped"].includes(source.state);
}

function showHealth(text, tone, hasTroubles = false) {
  say("health", text);
  $("health").className = `pill ${tone}`;
  $("health").disabled = !hasTroubles;
}

function showOutage() {
  showHealth("unreachable", "bad");
  const age = answeredAt ? ` These figures are from ${clock(answeredAt)}.` : "";
  say("failure", `The daemon does not answer (${outage}).${age}`);
}

function showTroubles(tables, sources) {
  const failing = tables.filter((table) => table.problem);
  const heldUp = sources.filter(isHeldUp);
  const trouble = (key, heading, text) => element("p", { class: "problem", "data-key": key }, heading, text);
  const troubles = [
    ...(listing.failure ? [trouble("listing", element("b", {}, "Cannot list the warehouse"), listing.failure)] : []),
    // The sources come first, since one of them can be the cause of hundreds of the tables' problems.
    ...heldUp.map(({ name, state, last_error }) =>
      trouble(`source ${name}`, element("b", {}, `Source ${name} is ${state}`), last_error)),
    ...failing.map(({ name, problem }) => trouble(name, element("a", { href: addressOf(name) }, name), problem)),
  ];
  const more = troubles.length - TROUBLES_SHOWN_MAX;
  $("troubles-card").hidden = troubles.length === 0;
  fill($("troubles"), troubles.slice(0, TROUBLES_SHOWN_MAX));
  say("more-troubles", more > 0 ? `And ${count(more)} more, marked below.` : "");

  if (outage) return showOutage();
  say("failure", "");
  const subjects = [
    failing.length && counted(failing.length, "table"),
    heldUp.length && counted(heldUp.length, "source"),
  ].filter(Boolean);
  const verb = failing.length + heldUp.length === 1 ? "needs" : "need";
  if (subjects.length) showHealth(`${subjects.join(", ")} ${verb} attention`, "bad", true);
  else if (listing.failure) showHealth("the warehouse needs attention", "bad", true);
  else if (!latest.ready) showHealth("recovering", "");
  else showHealth("ready", "good");
}

function measureRates(tables) {
  const at = performance.now();
  // Choosing a table refreshes early, and so short a sample would be noise.
  if (lastSample && at - lastSample.at < REFRESH_MS / 2) return;
  const written = new Map(tables.map((table) => [table.name, table.rows_written]));
  const rates = new Map();
  if (lastSample) {
    for (const [name, rows] of written) {
      const added = Math.max(0, rows - (lastSample.written.get(name) ?? 0));
      rates.set(name, (1000 * added) / (at - lastSample.at));
    }
    rateHistory = [...rateHistory, sum([...rates.values()], Number)].slice(-HISTORY_LENGTH);
  }
  lastSample = { at, written, rates };
}

// A trickle of rows must not be rounded to none.
function rateText(rate) {
  return rate > 0 && rate < 1 ? "< 1" : count(rate);
}

function showRate() {
  say("rate", rateHistory.length && !outage ? rateText(rateHistory.at(-1)) : "–");
  const top = Math.max(1, ...rateHistory);
  const step = (HISTORY_LENGTH - 1) / Math.max(1, rateHistory.length - 1);
  const line = rateHistory.map((rate, index) => `${index * step},${20 - (19 * rate) / top}`).join(" ");
  $("history").querySelector("polyline").setAttribute("points", line);
  $("history").querySelector("polygon").setAttribute("points", rateHistory.length > 1 ? `0,20 ${line} 59,20` : "");
}

function isRunning(table) {
  return table.figures?.state === "running";
}

function showLag(tables) {
  const waiting = sum(latest.tables, (table) => table.building_rows + table.sealed_rows);
  // The log of a table that is failing or recovering may hold rows that no figure counts.
  const isCertain = latest.ready && tables.every((table) => !table.problem && (isRunning(table) || !table.figures));
  say("lag", duration(Math.max(0, ...latest.tables.map((table) => table.commit_lag_s))));
  if (waiting) say("uncommitted", `${counted(waiting, "row")} in memory, readable here and awaiting a commit`);
  else if (isCertain) say("uncommitted", "Every row is committed");
  else say("uncommitted", "Tables that are recovering or need attention may have uncommitted rows");
}

function showMemory({ budget, cache, shares }) {
  const amounts = [...Object.entries(shares).map(([kind, share]) => [kind, share.used]), ["cache", cache]];
  const parts = amounts.map(([kind, amount]) => ({ kind, amount, title: `${kind} ${size(amount)}` }));
  say("memory", size(sum(parts, (part) => part.amount)));
  say("budget", `of ${size(budget)}`);
  fill($("shares-bar"), segments(parts, budget));
  fill($("shares"), legend(parts));
}

// The lists of tables and sources

function tableStateCell({ figures, problem, isStale }) {
  if (isStale && figures?.state !== "failed") return stateCell("stale", "bad");
  if (!figures) return problem ? stateCell("cannot open", "bad") : stateCell("not open", "");
  if (problem) return stateCell(figures.state === "failed" ? "failed" : "needs attention", "bad");
  return stateCell(figures.state, figures.state === "running" ? "good" : "");
}

function tableRow(table) {
  const { name, figures } = table;
  const isChosen = name === choice.name;
  const link = element("a", { href: isChosen ? NO_CHOICE : addressOf(name), "aria-expanded": isChosen }, name);
  // A table that is not running has not read its log, so its zeros would mean nothing.
  const shown = isRunning(table) && [
    outage ? "–" : rateText(lastSample?.rates.get(name) ?? 0),
    duration(figures.commit_lag_s),
    size(figures.building_bytes + figures.sealed_bytes),
    size(figures.log_bytes),
    count(figures.level_0_runs),
    count(figures.files),
  ];
  const cells = [element("td", { class: "name" }, link), tableStateCell(table), ...figureCells("tables", shown)];
  return element("tr", { class: isChosen ? "chosen" : "", "data-key": name }, ...cells);
}

function showTables(tables) {
  const rows = [];
  for (const table of tables) {
    rows.push(tableRow(table));
    if (table.name === choice.name) rows.push(detailRow(table));
  }
  fill($("tables").tBodies[0], rows);
  $("tables").hidden = tables.length === 0;

  const isComplete = latest.listed && !listing.failure;
  const isMissing = isComplete && choice.name && !$("detail");
  say("no-such-table", isMissing ? `There is no table ${choice.name}.` : "");
  $("no-tables").hidden = tables.length > 0 || !isComplete;
  showHint();

  if (listing.failure) say("listing", "The warehouse could not be listed, so tables may be missing here.");
  else if (listing.isUnderWay || !listing.endedAt) say("listing", "Listing the warehouse…");
  else say("listing", `Tables that other programs made or dropped are as of ${clock(listing.endedAt)}.`);
}

function showHint() {
  const url = new URL(".", location.href).href.replace(/\/$/, "");
  const needsToken = sessionStorage.getItem("token") !== null;
  say("hint-lead", `None yet. ${needsToken ? "With an admin token in RTD_TOKEN, this" : "This"} makes one:`);
  const quotedUrl = `'${url.replaceAll("'", "%27")}'`;
  say("hint", `echo '{"id": 1, "status": "new"}' | rtd write orders --create --key id --url ${quotedUrl}`);
}

function sourceLag(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${Math.round(1000 * seconds)} ms` : duration(seconds);
}

function someOf(names) {
  const more = names.length - NAMES_SHOWN_MAX;
  return names.slice(0, NAMES_SHOWN_MAX).join(", ") + (more > 0 ? ` and ${count(more)} more` : "");
}

function sourceRow(source) {
  const route = element("p", { class: "quiet" }, `${source.upstream} into ${someOf(source.tables) || "no table yet"}`);
  const stale = Object.keys(source.stale);
  const tone = source.state === "following" && stale.length === 0 ? "good" : "";
  const staleNote = stale.length > 0 && element("p", { class: "quiet" }, `Stale: ${someOf(stale)}`);
  const figures = [sourceLag(source.lag_s), count(source.rows), source.progress ?? source.position ?? "–"];
  const cells = [
    element("td", { class: "name" }, source.name, route, staleNote),
    stateCell(source.state, isHeldUp(source) ? "bad" : tone),
    ...figureCells("sources", figures),
  ];
  return element("tr", { "data-key": source.name }, ...cells);
}

function showSources(sources) {
  $("sources-card").hidden = sources.length === 0;
  fill($("sources").tBodies[0], sources.map(sourceRow));
  const errors = sources.filter((source) => source.last_error).map((source) => {
    const text = `Last error of ${source.name}: ${source.last_error}`;
    return element("p", { class: isHeldUp(source) ? "problem" : "note" }, text);
  });
  fill($("source-errors"), [...errors, ...sources.flatMap(sourceWarnings)]);
}

function sourceWarnings({ name, warnings }) {
  const more = warnings.length - TROUBLES_SHOWN_MAX;
  const shown = warnings.slice(0, TROUBLES_SHOWN_MAX).map((text) =>
    element("p", { class: "warning" }, `${name}: ${text}`));
  const rest = `And ${count(more)} more of ${name}; \`rtd mirror --name ${name}\` shows all.`;
  return more > 0 ? [...shown, element("p", { class: "note" }, rest)] : shown;
}

// The chosen table's details, which lie right under its row

function chosenDescription() {
  return latest.description?.name === choice.name ? latest.description : null;
}

function detailRow(table) {
  const description = chosenDescription();
  const problem = table.problem ?? choice.openFailure;
  const parts = [problem && element("p", { id: "detail-problem", class: "problem" }, problem)];
  if (description) {
    parts.push(warnings(description), jobs(description));
    parts.push(facts(description), columns(description), storage(description), lookAgain());
  } else {
    parts.push(notOpen(table));
  }
  const cell = element("td", { colspan: $("tables").tHead.rows[0].cells.length }, ...parts);
  return element("tr", { id: "detail", "data-key": `details of ${table.name}` }, cell);
}

function warnings(table) {
  const ofSources = (table.sources ?? []).flatMap((source) => source.warnings);
  const items = [...table.warnings, ...ofSources].map((text) => element("p", { class: "warning" }, text));
  return items.length > 0 && element("div", { id: "warnings" }, ...items);
}

// A replace that is being staged does not know how many rows are still to come, so it has no bar.
function jobProgress({ state, done, total }) {
  if (state === "staging") return { text: `${counted(done, "row")} staged` };
  if (state === "waiting") return { text: "waiting for its turn" };
  const percent = total ? Math.floor((100 * done) / total) : 0;
  return { text: total ? `${percent}% of the work known so far` : "running", percent };
}

function jobItem(job) {
  const { text, percent } = jobProgress(job);
  const origin = ` · begun at ${clock(new Date(job.started_ms))} as job ${job.id}`;
  const bar = { class: "bar", role: "progressbar", "aria-label": job.kind, "aria-valuenow": percent };
  return element(
    "div",
    { "data-key": job.id },
    element("p", {}, element("b", {}, job.kind), `: ${text}`, element("span", { class: "quiet" }, origin)),
    percent !== undefined && element("div", bar, ...segments([{ kind: "higher", amount: percent, title: text }], 100)),
    job.error && element("p", { class: "problem" }, job.error.message),
  );
}

function jobs(table) {
  if (table.jobs.length === 0) return null;
  return element("div", { id: "jobs" }, element("h3", {}, "Jobs under way"), ...table.jobs.map(jobItem));
}

function lookAgain() {
  const button = element("button", { id: "look-again", class: "link" }, choice.isOpening ? "Looking…" : "Look now");
  const caveat = "What other programs commit shows at the table's next use. ";
  return element("p", { id: "look", class: "note" }, caveat, button);
}

function notOpen(table) {
  if (choice.isOpening || table.figures) return element("p", { id: "not-open", class: "quiet" }, "Opening…");
  const isFailing = (table.problem && !table.isStale) || choice.openFailure;
  const button = element("button", { id: "open", class: "link" }, isFailing ? "Try again" : "Open it");
  const cause = isFailing ? "Nothing is known of its rows. " : "This table is not open, since nobody is using it. ";
  return element("p", { id: "not-open", class: "quiet" }, cause, button);
}

// Two descriptions with the same mark have the same rows.
function markOf(description) {
  return `${description.snapshot_id} ${description.offset}`;
}

function liveRows(description) {
  const figure = (rows) => element("span", { id: "live-rows" }, count(rows));
  if (description.live_rows !== null) return [figure(description.live_rows)];
  if (description.state !== "running") return ["not known"];
  const last = choice.lastCount;
  const button = element("button", { id: "count", class: "link" }, choice.isCounting ? "Counting…" : "Count");
  if (!last) return [button];
  if (last.failure) return [`not counted: ${last.failure} `, button];
  if (last.mark === markOf(description)) return [figure(last.rows)];
  return [figure(last.rows), ` at ${clock(last.at)} `, button];
}

function icebergStanding({ metadata_location, snapshots_behind }) {
  if (!metadata_location) return "not published yet";
  return snapshots_behind ? `${counted(snapshots_behind, "snapshot")} behind` : "up to date";
}

function facts(table) {
  const isKeyed = table.primary_key.length > 0;
  // A table that is not running may not have read its snapshot, and would then pass for an empty one.
  const ifRunning = (text) => [table.state === "running" ? text : "not known"];
  const values = {
    "Live rows": liveRows(table),
    "Stored rows": ifRunning(count(table.stored_rows)),
    "Primary key": [isKeyed ? table.primary_key.join(", ") : "none (append only)"],
    "Partitioned by": [table.partition_by.join(", ")],
    "Merge engine": [isKeyed && (table.options["merge-engine"] ?? "deduplicate")],
    "Snapshot": ifRunning(String(table.snapshot_id ?? "none yet")),
    "Offset": ifRunning(count(table.offset)),
    "Committed offset": ifRunning(count(table.committed_offset)),
    "Iceberg": [table.iceberg && `${table.iceberg.format}, ${ifRunning(icebergStanding(table.iceberg))[0]}`],
    "Owner": [table.owner],
    "Read only": [table.read_only],
  };
  const items = Object.entries(values).filter(([, value]) => value.some(Boolean)).map(([label, value]) =>
    element("div", { "data-key": label }, element("dt", {}, label), element("dd", {}, ...value)));
  return element("dl", { id: "facts" }, ...items);
}

function columns(table) {
  const items = table.columns.map((column) =>
    element("li", {}, `${column.name} `, element("span", { class: "quiet" }, typeName(column.type))));
  return element("ul", { id: "columns" }, ...items);
}

// The parts of a bar, for one bucket or for the whole table.
function storageParts(memoryRows, memoryBytes, levels) {
  const inMemory = `Memory: ${counted(memoryRows, "row")} awaiting a commit, ${size(memoryBytes)}`;
  const inFiles = levels.map(({ level, rows, files, bytes }) => ({
    kind: level === 0 ? "level-0" : "higher",
    amount: rows,
    title: `Level ${level}: ${counted(rows, "stored row")}, ${counted(files, "file")}, ${size(bytes)}`,
  }));
  return [{ kind: "memory", amount: memoryRows, title: inMemory }, ...inFiles].filter((part) => part.amount > 0);
}

function bucketBars(buckets) {
  const bars = buckets.map((bucket) => {
    const parts = storageParts(bucket.memory_rows, bucket.memory_bytes, bucket.levels);
    const name = [bucket.partition, `bucket ${bucket.bucket}`].filter(Boolean).join(" · ");
    return { name, parts, amount: sum(parts, (part) => part.amount) };
  });
  const largest = Math.max(1, ...bars.map((bar) => bar.amount));
  const cells = bars.flatMap(({ name, parts, amount }) => {
    const label = parts.map((part) => part.title).join("; ");
    return [
      element("span", { class: "name" }, name),
      element("div", { class: "bar", role: "img", "aria-label": label }, ...segments(parts, largest)),
      element("span", { class: "quiet" }, count(amount)),
    ];
  });
  return element("div", { id: "buckets" }, ...cells);
}

function storage(table) {
  const { memory, buckets } = table;
  if (buckets.length === 0) return null;
  const memoryBytes = memory.building_bytes + memory.sealed_bytes;
  const totals = storageParts(memory.building_rows + memory.sealed_rows, memoryBytes, table.levels);
  const part = `The first ${count(buckets.length)} of ${count(table.bucket_count)} buckets`;
  return element(
    "div",
    { id: "storage" },
    element("h3", {}, "Stored and uncommitted rows in each bucket"),
    element("p", { class: "note" }, "Replaced and deleted rows stay stored until a compaction removes them."),
    element("ul", { id: "levels", class: "legend" }, ...legend(totals)),
    bucketBars(buckets),
    table.bucket_count > buckets.length && element("p", { class: "note" }, part),
  );
}

// Scrolls no further than it takes to show the row and its details, or as much of them as fits.
function revealChoice() {
  const detail = $("detail");
  if (!choice.needsRevealing) return;
  if (!detail) {
    choice.needsRevealing = choice.needsOpening || choice.isOpening;
    return;
  }
  const row = detail.previousElementSibling;
  detail.scrollIntoView({ block: "nearest" });
  row.scrollIntoView({ block: "nearest" });
  row.querySelector("a").focus({ preventScroll: true });
  // The details grow when the description arrives, and must then be revealed once more.
  choice.needsRevealing = (choice.needsOpening || choice.isOpening) && !chosenDescription();
}

function draw() {
  if (!latest) {
    if (outage) showOutage();
    return;
  }
  const tables = tablesOf(latest);
  $("sign-in").hidden = true;
  $("status").hidden = false;
  $("status").classList.toggle("stale", outage !== null);
  say("version", `rtd ${latest.version} ·`);
  showTroubles(tables, latest.sources);
  showRate();
  showLag(tables);
  showMemory(latest.memory);
  showTables(tables);
  showSources(latest.sources);
  revealChoice();
}

// Requests

async function get(path, timeoutMs) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.ok) return response.json();
  // A proxy in front of the daemon has errors of its own, in any form.
  const isJson = response.headers.get("content-type") === "application/json";
  const message = isJson ? (await response.json()).error?.message : null;
  throw Object.assign(new Error(message ?? `HTTP status ${response.status}`), { status: response.status });
}

function causeOf(error) {
  if (error.name === "TimeoutError") return "the request timed out";
  // This is how `fetch` reports that it got no reply, in words that differ from browser to browser.
  return error instanceof TypeError ? "no connection" : error.message;
}

// The names arrive with the next status, since the daemon keeps the listing and corrects it as tables come and go.
async function listWarehouse() {
  if (listing.isUnderWay) return;
  listing.isUnderWay = true;
  draw();
  try {
    await get("v1/tables", STORAGE_TIMEOUT_MS);
    listing.failure = null;
    listing.retryMs = LISTING_FRESH_MS / 2;
  } catch (error) {
    listing.failure = causeOf(error);
    listing.retryMs *= 2;
  }
  listing.endedAt = new Date();
  await refresh();
  listing.isUnderWay = false;
  draw();
}

function isListingDue() {
  if (listing.failure) return Date.now() - listing.endedAt > listing.retryMs;
  return !listing.endedAt || !latest.listed;
}

// The description arrives with the next status, which has one only for an open table.
async function openTable(chosen) {
  if (chosen.isOpening) return;
  chosen.needsOpening = false;
  chosen.isOpening = true;
  chosen.openFailure = null;
  draw();
  try {
    await get(`v1/tables/${encodeURIComponent(chosen.name)}`, STORAGE_TIMEOUT_MS);
  } catch (error) {
    // The list tells of a table that does not exist, and one of that name may yet be made.
    chosen.openFailure = error.status === 404 ? null : causeOf(error);
  }
  await refresh();
  chosen.isOpening = false;
  draw();
}

async function countRows(chosen, description) {
  if (chosen.isCounting) return;
  const asked = { mark: markOf(description), at: new Date() };
  chosen.isCounting = true;
  draw();
  try {
    const reply = await get(`v1/tables/${encodeURIComponent(chosen.name)}/count`, STORAGE_TIMEOUT_MS);
    chosen.lastCount = { ...asked, rows: reply.count };
  } catch (error) {
    chosen.lastCount = { ...asked, failure: causeOf(error) };
  }
  chosen.isCounting = false;
  draw();
}

function isCountDue(description) {
  if (description.live_rows !== null || description.state !== "running") return false;
  const rows = description.stored_rows + description.memory.building_rows + description.memory.sealed_rows;
  return rows <= COUNTED_ROWS_MAX && choice.lastCount?.mark !== markOf(description);
}

// These run beside the polling, so that slow storage cannot hold up the figures that would tell of it.
function startDueRequests() {
  const description = chosenDescription();
  if (isListingDue()) listWarehouse();
  if (choice.needsOpening) openTable(choice);
  if (description && isCountDue(description)) countRows(choice, description);
}

function askForToken(refusal) {
  latest = null;
  answeredAt = null;
  outage = null;
  say("failure", sessionStorage.getItem("token") && `Refused: ${refusal}`);
  sessionStorage.removeItem("token");
  showHealth("locked", "");
  $("status").hidden = true;
  $("sign-in").hidden = false;
  $("token").focus();
}

// What failed for lack of the daemon or of a token deserves another try. A restart also resets the daemon's counters.
function forgetFailures() {
  if (listing.failure) listing.endedAt = null;
  listing.failure = null;
  choice.openFailure = null;
  choice.lastCount = null;
  lastSample = null;
}

function takeStatus(status) {
  if (outage || !latest) forgetFailures();
  const hasOpened = status.description && !latest?.description;
  if (hasOpened) choice.openFailure = null;
  latest = status;
  answeredAt = new Date();
  outage = null;
  if (!chosenDescription()) choice.lastCount = null;
  measureRates(status.known_tables);
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  // A tab that is shown again refreshes at once, so a hidden one needs no timer.
  if (document.hidden) return;
  const query = choice.name ? `?table=${encodeURIComponent(choice.name)}` : "";
  const reply = await get(`v1/status${query}`, STATUS_TIMEOUT_MS).then(
    (status) => ({ status }),
    (error) => ({ error }),
  );
  if (mine !== round) return;
  if (reply.error?.status === 401) return askForToken(reply.error.message);
  timer = setTimeout(refresh, REFRESH_MS);
  if (reply.error) {
    outage = causeOf(reply.error);
    return draw();
  }
  takeStatus(reply.status);
  draw();
  startDueRequests();
  if (chooseInShortList()) await refresh();
}

// Choosing a table

function nameInAddress() {
  const name = new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
  return name.includes(".") ? name : null;
}

function newChoice(name, isByUser = true) {
  return {
    name,
    needsOpening: isByUser && name !== null,
    needsRevealing: isByUser,
    isOpening: false,
    openFailure: null,
    isCounting: false,
    lastCount: null,
  };
}

// Returns whether it chose a table. It takes only one that is open already, since nobody has asked for it.
function chooseInShortList() {
  const tables = tablesOf(latest);
  const isUndecided = !location.hash && !tables.some((table) => table.name === choice.name);
  if (!isUndecided || !latest.listed) return false;
  const first = tables.length <= SHORT_LIST_MAX ? tables.find(isRunning) : undefined;
  choice = newChoice(first?.name ?? null, false);
  return first !== undefined;
}

function chooseByAddress() {
  choice = newChoice(nameInAddress());
  if (latest && choice.needsOpening) openTable(choice);
  draw();
  refresh();
}

addEventListener("hashchange", chooseByAddress);

$("troubles").addEventListener("click", (event) => {
  // A link to the table that is chosen already does not change the address.
  if (event.target.hash === location.hash) chooseByAddress();
});

$("tables").addEventListener("click", (event) => {
  if (event.target.id === "count") countRows(choice, chosenDescription());
  if (event.target.id === "look-again") openTable(choice);
  if (event.target.id === "open") {
    // The button is about to go, and the focus would go with it.
    choice.needsRevealing = true;
    openTable(choice);
  }
});

$("health").addEventListener("click", () => {
  scrollTo(0, 0);
  $("troubles-card").focus({ preventScroll: true });
});

$("list-again").addEventListener("click", listWarehouse);

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  $("token").value = "";
  refresh();
});

document.addEventListener("visibilitychange", () => {
  // Whoever comes back to the tab may have made a table with another engine meanwhile.
  if (!listing.failure && Date.now() - listing.endedAt > LISTING_FRESH_MS) listing.endedAt = null;
  refresh();
});

refresh();
