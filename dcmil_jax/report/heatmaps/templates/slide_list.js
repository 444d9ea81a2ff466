// The sortable list of slides, and the keyboard shortcuts. `slides` holds the rows of slides.csv.

const collator = new Intl.Collator("en", { numeric: true });
const headers = [...document.querySelectorAll("th")];
const rowsBySlide = new Map(slides.map((slide) => [slide, createRow(slide)]));
let visibleSlides = [];

function createRow(slide) {
  const row = document.importNode(getElement("slide-row").content.firstElementChild, true);
  const texts = {
    "slide-id": slide.slide_id,
    "patient-id": slide.patient_id === slide.slide_id ? "" : slide.patient_id,
    "risk": formatScore(slide.risk),
    "risk-group": slide.risk_group,
  };
  for (const [className, text] of Object.entries(texts)) row.querySelector(`.${className}`).textContent = text;
  row.querySelector("img").src = getSlideUrl(slide, "jpg");
  row.title = slide.slide_id;
  row.dataset.group = slide.risk_group;
  row.addEventListener("click", () => selectSlide(slide));
  return row;
}

/** Reverses the order if `header` is already the sort key. Missing values are always last. */
function sortSlides(header) {
  const column = header.dataset.column;
  const isText = column === "slide_id";
  const isAscending = header.ariaSort ? header.ariaSort === "descending" : isText;
  for (const otherHeader of headers) otherHeader.ariaSort = null;
  header.ariaSort = isAscending ? "ascending" : "descending";
  const compareValues = isText ? collator.compare : (first, second) => first - second;
  slides.sort((first, second) => (first[column] === null) - (second[column] === null)
    || (isAscending ? 1 : -1) * compareValues(first[column], second[column])
    || collator.compare(first.slide_id, second.slide_id));
  renderRows();
}

function renderRows() {
  const query = getElement("search").value.trim().toLowerCase();
  visibleSlides = slides.filter(
    (slide) => [slide.slide_id, slide.patient_id].some((id) => id.toLowerCase().includes(query)),
  );
  getElement("slide-rows").replaceChildren(...visibleSlides.map((slide) => rowsBySlide.get(slide)));
  getElement("slide-count").textContent = `${visibleSlides.length} of ${slides.length} slides`;
}

function selectSlide(slide) {
  if (!slide) return;
  rowsBySlide.get(selectedSlide)?.removeAttribute("aria-current");
  const row = rowsBySlide.get(slide);
  row.ariaCurrent = true;
  row.scrollIntoView({ block: "nearest" });
  history.replaceState(null, "", getSlideFragment(slide));
  loadSlide(slide);
}

function getSlideFragment(slide) {
  return `#${new URLSearchParams({ slide: slide.slide_id })}`;
}

function selectLinkedSlide() {
  const slideId = new URLSearchParams(location.hash.slice(1)).get("slide");
  selectSlide(slides.find((slide) => slide.slide_id === slideId) ?? visibleSlides[0]);
}

function selectAdjacentSlide(offset) {
  selectSlide(visibleSlides[visibleSlides.indexOf(selectedSlide) + offset]);
}

const actionsByKey = {
  "arrowup": () => selectAdjacentSlide(-1),
  "arrowdown": () => selectAdjacentSlide(1),
  "h": toggleHeatmap,
  "+": () => viewport.zoomBy(Viewport.ZOOM_STEP),
  "=": () => viewport.zoomBy(Viewport.ZOOM_STEP),
  "-": () => viewport.zoomBy(1 / Viewport.ZOOM_STEP),
  "0": () => viewport.fitBounds(),
};
document.addEventListener("keydown", (event) => {
  const action = actionsByKey[event.key.toLowerCase()];
  const isArrowKey = event.key.startsWith("Arrow");
  const isForControl = event.target.matches(isArrowKey ? "select" : "#search");
  if (!action || isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
for (const header of headers) header.addEventListener("click", () => sortSlides(header));
getElement("search").addEventListener("input", renderRows);
window.addEventListener("hashchange", selectLinkedSlide);

getElement("model-warning").hidden = new Set(slides.map((slide) => slide.model_id)).size < 2;
sortSlides(headers.find((header) => header.dataset.column === "risk"));
selectLinkedSlide();
