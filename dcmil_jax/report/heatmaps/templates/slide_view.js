// Shows one slide. Ids reach the DOM only as textContent or attributes, and URLs only encoded.

const MAX_SCALE_BAR_PX = 160;
const getElement = (id) => document.getElementById(id);
const viewport = new Viewport(getElement("map"), renderScaleBar);
let selectedSlide = null;
/** The argument of the selected slide's script: see `viewer.write_slide_files`. */
let content = null;
let lastVisibleOpacity = getElement("opacity").defaultValue;

function formatScore(value) {
  return value === null ? "" : value.toFixed(2).replace(/^-(?=0\.00)/, "").replace("-", "\u2212");
}

function formatLength(length, unit) {
  return unit === "µm" && length >= 1000 ? `${length / 1000} mm` : `${+length.toPrecision(3)} ${unit}`;
}

function formatPosition(tileIndex, separator) {
  const formatCoordinate = (axis) => `${axis} ${Math.round(content.tiles[axis][tileIndex])} ${content.unit}`;
  return ["x", "y"].map(formatCoordinate).join(separator);
}

function getSlideUrl(slide, extension) {
  return `viewer/${encodeURIComponent(slide.slide_id)}.${extension}`;
}

function getTileBounds(tileIndex) {
  const { tiles, tile_side: side } = content;
  return { x: tiles.x[tileIndex], y: tiles.y[tileIndex], width: side, height: side };
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function createSvgElement(tagName, attributes) {
  return setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tagName), attributes);
}

/** Returns the tile's full-resolution image at its position, or no element without a slide file. */
function createTileImages(tileIndex) {
  const href = content.tile_images[tileIndex];
  return href ? [createSvgElement("image", { href, ...getTileBounds(tileIndex) })] : [];
}

function loadSlide(slide) {
  selectedSlide = slide;
  document.title = getElement("slide-title").textContent = slide.slide_id;
  const foldNoun = slide.folds.includes(",") ? "folds" : "fold";
  getElement("slide-summary").textContent = [
    slide.patient_id && `Patient ${slide.patient_id}`,
    slide.risk !== null && `risk ${formatScore(slide.risk)}`,
    slide.risk_group && `${slide.risk_group}-risk group`,
    slide.basis && `${slide.basis}, ${foldNoun} ${slide.folds}`,
    slide.basis === "never held out" && "the maps are overfitted",
  ].filter(Boolean).join(" · ");
  getElement("content").ariaBusy = true;
  getElement("load-error").hidden = true;

  const script = document.createElement("script");
  script.src = getSlideUrl(slide, "js");
  script.onload = script.onerror = () => {
    script.remove();
    if (slide === selectedSlide) getElement("load-error").hidden = content?.slide_id === slide.slide_id;
  };
  document.head.append(script);
}

/** Each slide's script calls this. It is ignored if another slide was selected while it loaded. */
function showSlideContent(loadedContent) {
  if (loadedContent.slide_id !== selectedSlide.slide_id) return;
  content = loadedContent;
  // Without a thumbnail, the risk layer in uniform gray shows where the tiles are.
  setAttributes(getElement("thumbnail"), content.thumbnail
    ? { href: content.thumbnail, class: "", ...content.bounds }
    : { href: content.layers[0].image, class: "tile-mask", ...content.layer_bounds });

  const previousLabel = getElement("layer").value;
  getElement("layer").replaceChildren(
    ...content.layers.map(({ label }) => new Option(label, label, false, label === previousLabel)),
  );
  renderLayer();
  renderExtremeTiles();
  viewport.setSlide(content.bounds, content.tile_side);
  getElement("tile-tooltip").hidden = true;
  getElement("content").ariaBusy = false;
}

function renderLayer() {
  const { image, limits, colors } = content.layers[getElement("layer").selectedIndex];
  for (const id of ["heatmap", "desaturation"]) setAttributes(getElement(id), { href: image, ...content.layer_bounds });
  selectTile(null);
  getElement("legend-colors").style.background = `linear-gradient(to right, ${colors})`;
  [getElement("legend-min").textContent, getElement("legend-max").textContent] = limits.map(formatScore);
}

function renderExtremeTiles() {
  for (const id of ["tile-images", "outlines"]) getElement(id).replaceChildren();
  for (const [group, tileIndices] of Object.entries(content.extreme_tiles)) {
    getElement(group).replaceChildren(...tileIndices.map(createTileButton));
    getElement("tile-images").append(...tileIndices.flatMap(createTileImages));
    for (const className of ["halo", group]) {
      getElement("outlines").append(
        ...tileIndices.map((index) => createSvgElement("rect", { class: className, ...getTileBounds(index) })),
      );
    }
  }
  const side = formatLength(content.tile_side * (content.um_per_unit ?? 1), content.um_per_unit ? "µm" : "px");
  getElement("tile-note").textContent = `${content.tiles.x.length.toLocaleString("en")} tiles of ${side}. Select one to zoom to it.`
    + (content.thumbnail ? "" : " To see the tissue, pass this slide to dcmil explain in --slides.");
}

function createTileButton(tileIndex) {
  const button = document.createElement("button");
  button.value = tileIndex;
  const image = content.tile_images[tileIndex];
  if (image) {
    button.style.backgroundImage = `url(${image})`;
    button.title = formatPosition(tileIndex, ", ");
  } else {
    button.className = "without-image";
    button.textContent = formatPosition(tileIndex, "\n");
  }
  button.appendChild(document.createElement("span")).textContent = formatScore(content.tiles.risk[tileIndex]);
  button.addEventListener("click", () => {
    selectTile(tileIndex);
    viewport.zoomToTile(getTileBounds(tileIndex));
  });
  return button;
}

/** Draws one tile above the heatmap, in its own colors. With null, the heatmap covers all tiles. */
function selectTile(tileIndex) {
  for (const button of document.querySelectorAll(".tiles button")) button.ariaPressed = +button.value === tileIndex;
  getElement("selected-tile").replaceChildren(...(tileIndex === null ? [] : createTileImages(tileIndex)));
}

function renderScaleBar(pixelsPerUnit) {
  if (!content) return;
  const maxLength = (MAX_SCALE_BAR_PX / pixelsPerUnit) * (content.um_per_unit ?? 1);
  const magnitude = 10 ** Math.floor(Math.log10(maxLength));
  const length = magnitude * ([5, 2].find((step) => step * magnitude <= maxLength) ?? 1);
  getElement("scale-bar").style.width = `${(MAX_SCALE_BAR_PX * length) / maxLength}px`;
  getElement("scale-bar").textContent = formatLength(length, content.um_per_unit ? "µm" : "px");
}

function renderTooltip(event) {
  if (!content) return;
  const { x, y } = viewport.getPoint(event);
  const { tiles, tile_side: side } = content;
  const isInTile = (start, coordinate) => start <= coordinate && coordinate < start + side;
  const tileIndex = tiles.x.findIndex((left, index) => isInTile(left, x) && isInTile(tiles.y[index], y));
  getElement("tile-tooltip").hidden = tileIndex < 0;
  if (tileIndex < 0) return;
  getElement("tile-tooltip").value = `Tile risk ${formatScore(tiles.risk[tileIndex])} · ${formatPosition(tileIndex, ", ")}`;
}

function renderOverlays() {
  const opacity = getElement("opacity").valueAsNumber;
  if (opacity) lastVisibleOpacity = opacity;
  getElement("heatmap").style.opacity = opacity / 100;
  getElement("desaturation").style.opacity = Math.min(1, opacity / 50);
  selectTile(null);
  getElement("outlines").style.display = getElement("show-outlines").checked ? "" : "none";
}

function toggleHeatmap() {
  getElement("opacity").value = getElement("opacity").valueAsNumber ? 0 : lastVisibleOpacity;
  renderOverlays();
}

getElement("layer").addEventListener("change", renderLayer);
getElement("opacity").addEventListener("input", renderOverlays);
getElement("show-outlines").addEventListener("input", renderOverlays);
getElement("zoom-in").addEventListener("click", () => viewport.zoomBy(Viewport.ZOOM_STEP));
getElement("zoom-out").addEventListener("click", () => viewport.zoomBy(1 / Viewport.ZOOM_STEP));
getElement("zoom-fit").addEventListener("click", () => viewport.fitBounds());
getElement("map").addEventListener("pointermove", renderTooltip);
getElement("map").addEventListener("pointerleave", () => { getElement("tile-tooltip").hidden = true; });
// A browser may restore the controls' values after a reload.
window.addEventListener("pageshow", renderOverlays);
renderOverlays();
