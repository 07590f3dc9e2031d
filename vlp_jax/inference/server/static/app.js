// The search page. All that comes from the server or the user goes into the page as text, and never as HTML.
// A query is {q: TEXT}, {like: ID}, {file: PICTURE}, or {} for all pictures.

const PAGE_SIZE = 40;
const MAX_RANK = 10000;
const MAX_UPLOAD_BYTES = 20 * 2 ** 20;

const $ = (id) => document.getElementById(id);
const imageUrl = (id, form) => `api/images/${encodeURIComponent(id)}/${form}`;
const isSearch = (query) => Object.keys(query).length > 0;

let current = { query: {}, hits: [], offset: 0, aborter: new AbortController() };
let viewed = 0; // the number of the hit in the viewer

// Asking the server.

async function ask(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error("The server does not answer. Check that it is still running.");
  }
  if (response.ok) return response.status === 204 ? null : response.json();
  const answer = await response.json().catch(() => ({}));
  const message = answer.error ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function askForPage({ query, offset, aborter }) {
  const { file, ...fields } = query;
  if (file?.size > MAX_UPLOAD_BYTES) throw new Error(`${file.name} is over 20 MiB. Choose a smaller picture.`);
  const url = `api/${isSearch(query) ? "search" : "images"}?${new URLSearchParams({ ...fields, offset, top: PAGE_SIZE })}`;
  return ask(url, { signal: aborter.signal, ...(file && { method: "POST", body: file }) });
}

// Searching.

function go(query) {
  // A picture has no address, so only the browser's history holds it.
  history.pushState(query, "", query.file || !isSearch(query) ? "./" : `?${new URLSearchParams(query)}`);
  show(query);
}

function queryInAddress() {
  const fields = new URLSearchParams(location.search);
  const name = ["q", "like"].find((name) => fields.get(name)?.trim());
  return history.state ?? (name ? { [name]: fields.get(name) } : {});
}

function show(query) {
  current.aborter.abort();
  current = { query, hits: [], offset: 0, aborter: new AbortController() };
  $("viewer").close();
  $("text").value = query.q ?? "";
  $("status").textContent = isSearch(query) ? "Searching…" : "Loading…";
  $("grid").ariaBusy = "true";
  $("more").hidden = true;
  showExample(query);
  loadMore();
}

function showExample({ like, file }) {
  const example = $("example");
  URL.revokeObjectURL(example.src);
  example.hidden = !like && !file;
  if (!example.hidden) example.src = file ? URL.createObjectURL(file) : imageUrl(like, "thumbnail");
}

async function loadMore() {
  const search = current;
  if (search.isLoading) return;
  search.isLoading = true;
  const isFirst = search.offset === 0;
  $("error").hidden = true;
  try {
    const [hits, summary] = await Promise.all([askForPage(search), isFirst && ask("api/index")]);
    if (search !== current) return;
    if (isFirst) begin(search.query, summary);
    append(search, hits);
  } catch (error) {
    if (search === current) fail(error, isFirst);
  } finally {
    search.isLoading = false;
  }
}

function begin(query, { name, images }) {
  const count = `${images.toLocaleString()} ${images === 1 ? "picture" : "pictures"}`;
  let status = `${count}. Describe the one that you are looking for, or drop a picture here.`;
  if (query.q) status = `The closest to “${query.q}” come first, among ${count}.`;
  if (query.like || query.file) status = `The most like this one come first, among ${count}.`;
  clearGrid(status);
  $("name").textContent = name;
  $("login").hidden = true;
  document.title = query.q ? `${query.q} · ${name}` : name;
}

function clearGrid(status) {
  $("status").textContent = status;
  $("grid").replaceChildren();
  $("grid").ariaBusy = "false";
  scrollTo(0, 0);
}

function append(search, hits) {
  const known = new Set(search.hits.map((hit) => hit.id)); // An update of the index may have moved them down.
  const first = search.hits.length;
  for (const hit of hits.filter((hit) => !known.has(hit.id))) {
    $("grid").append(tile(hit, search.hits.length, isSearch(search.query)));
    search.hits.push(hit);
  }
  search.offset += hits.length;
  if (document.activeElement === $("more")) focusTile(first);
  $("more").hidden = hits.length < PAGE_SIZE || (isSearch(search.query) && search.offset >= MAX_RANK);
  if (!search.hits.length) $("status").textContent = "There is nothing to show. Add pictures with vlp-jax index.";
  nearTheEnd.unobserve($("more")); // Observing afresh also reports a button that is still in view.
  nearTheEnd.observe($("more"));
}

function fail(error, isFirst) {
  if (isFirst) clearGrid("");
  $("more").hidden = true;
  if (error.status === 401) {
    $("login").hidden = false;
    $("token").focus();
  } else {
    showError(error.message, { canRetry: !(error.status < 500) });
  }
}

function showError(reason, { canRetry }) {
  $("reason").textContent = reason;
  $("retry").hidden = !canRetry;
  $("error").hidden = false;
}

// Results.

function clock(seconds) {
  return new Date(1000 * seconds).toISOString().slice(seconds < 3600 ? 14 : 11, 19).replace(/^0/, "");
}

function tile(hit, number, hasScore) {
  const item = $("tile").content.firstElementChild.cloneNode(true);
  const [open, like] = item.querySelectorAll("button");
  const picture = item.querySelector("img");
  picture.onerror = () => {
    picture.remove();
    open.classList.add("absent");
  };
  picture.src = imageUrl(hit.id, "thumbnail");
  open.ariaLabel = open.title = hit.image;
  open.onclick = () => view(number);
  like.ariaLabel = `More like this: ${hit.image}`;
  like.onclick = () => go({ like: hit.id });
  item.querySelector(".name").textContent = hit.image.split("/").pop().replace(/^\d+b?$/, "row $&");
  item.querySelector(".score").textContent = hasScore ? hit.score.toFixed(3) : "";
  if (hit.is_clip) Object.assign(item.querySelector(".time"), { hidden: false, textContent: `▶ ${clock(hit.start ?? 0)}` });
  return item;
}

function focusTile(number) {
  $("grid").children[number]?.querySelector(".open").focus();
}

function view(number) {
  const hit = current.hits[number];
  if (!hit) return;
  viewed = number;
  const media = document.createElement(hit.is_clip ? "video" : "img");
  media.onerror = () => {
    if (!media.isConnected) return;
    $("stage").textContent = hit.is_clip ? "This browser cannot play the video, or it has gone." : "The picture has gone.";
  };
  if (hit.is_clip) {
    const moment = hit.start === null ? "" : `#t=${hit.start}`;
    Object.assign(media, { controls: true, autoplay: true, playsInline: true, src: imageUrl(hit.id, "video") + moment });
  } else {
    Object.assign(media, { alt: hit.image, src: imageUrl(hit.id, "preview") });
  }
  $("stage").replaceChildren(media);
  $("title").textContent = hit.image;
  if (!$("viewer").open) $("viewer").showModal();
  if (number >= current.hits.length - 4 && !$("more").hidden) loadMore();
}

// Events.

const nearTheEnd = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && loadMore(), { rootMargin: "400px" });

function usePicture(file) {
  if (file) go({ file });
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  const q = $("text").value.trim();
  go(q ? { q } : {});
};
$("login").onsubmit = async (event) => {
  event.preventDefault();
  try {
    const token = $("token").value.trim().replace(/[^!-~]/g, "?");
    await ask("api/session", { method: "POST", headers: { Authorization: `Bearer ${token}` } });
    $("token").value = "";
    $("text").focus();
    show(current.query);
  } catch (error) {
    showError(error.status === 401 ? "That is not this server's token." : error.message, { canRetry: false });
  }
};
$("more").onclick = $("retry").onclick = loadMore;
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  usePicture($("file").files[0]);
  $("file").value = "";
};
$("example").onerror = () => ($("example").hidden = true);
$("previous").onclick = () => view(viewed - 1);
$("next").onclick = () => view(viewed + 1);
$("similar").onclick = () => go({ like: current.hits[viewed].id });
$("close").onclick = () => $("viewer").close();
$("viewer").onclick = (event) => event.target === $("viewer") && $("viewer").close();
$("viewer").onclose = () => {
  if ($("viewer").open) return;
  $("stage").replaceChildren(); // This stops a video.
  if (current.hits.length) focusTile(viewed);
};
$("viewer").onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && event.target.tagName !== "VIDEO") view(viewed + step);
};
$("grid").onkeydown = (event) => {
  const columns = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  const number = [...$("grid").children].indexOf(event.target.closest("li")) + step;
  number < 0 ? $("text").focus() : focusTile(number);
};
$("text").onkeydown = (event) => {
  if (event.key !== "ArrowDown" || event.isComposing) return;
  event.preventDefault();
  focusTile(0);
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.tagName === "INPUT" || $("viewer").open) return;
  event.preventDefault();
  $("text").focus();
  $("text").select();
});
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("drop").hidden = false;
});
addEventListener("dragleave", (event) => event.relatedTarget || ($("drop").hidden = true));
addEventListener("drop", (event) => {
  $("drop").hidden = true;
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  usePicture(event.dataTransfer.files[0]);
});
addEventListener("paste", (event) => usePicture(event.clipboardData.files[0]));
addEventListener("popstate", () => show(queryInAddress()));

show(queryInAddress());
