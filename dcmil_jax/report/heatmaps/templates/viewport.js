/** Zooms and pans an SVG element through its viewBox. Points are in the slide's coordinates. */
class Viewport {
  static MIN_ZOOM = 0.5;
  static ZOOM_STEP = 1.6;

  bounds = { x: 0, y: 0, width: 1, height: 1 };
  tileSide = 1;
  center = { x: 0, y: 0 };
  /** At 1, `bounds` just fits the element. */
  zoom = 1;

  /** Calls `onChange` with the screen pixels per slide unit after each change of the view. */
  constructor(element, onChange) {
    this.element = element;
    this.onChange = onChange;
    new ResizeObserver(() => this.render()).observe(element);

    element.addEventListener("wheel", (event) => {
      event.preventDefault();
      const deltaPx = event.deltaY * (event.deltaMode === event.DOM_DELTA_PIXEL ? 1 : 30);
      // A pinch on a touchpad is a wheel event with ctrlKey and a small delta.
      const deltaPxPerDoubling = event.ctrlKey ? 70 : 250;
      this.zoomBy(2 ** (-deltaPx / deltaPxPerDoubling), this.getPoint(event));
    }, { passive: false });
    element.addEventListener("dblclick", (event) => this.zoomBy(2, this.getPoint(event)));

    let dragAnchor = null;
    element.addEventListener("pointerdown", (event) => {
      if (!event.isPrimary || event.button !== 0) return;
      element.setPointerCapture(event.pointerId);
      dragAnchor = this.getPoint(event);
    });
    element.addEventListener("pointermove", (event) => {
      if (!element.hasPointerCapture(event.pointerId)) return;
      const { x, y } = this.getPoint(event);
      this.center = { x: this.center.x + dragAnchor.x - x, y: this.center.y + dragAnchor.y - y };
      this.render();
    });
  }

  /** Returns the point under a mouse event. */
  getPoint({ clientX, clientY }) {
    return new DOMPoint(clientX, clientY).matrixTransform(this.element.getScreenCTM().inverse());
  }

  /** Returns the screen pixels per slide unit at a zoom of 1. */
  getFitScale() {
    const { width, height } = this.element.getBoundingClientRect();
    return Math.min(width / this.bounds.width, height / this.bounds.height);
  }

  /** Returns the zoom at which one tile spans the element's shorter side. */
  getTileZoom() {
    const { width, height } = this.element.getBoundingClientRect();
    return Math.min(width, height) / this.tileSide / this.getFitScale();
  }

  setSlide(bounds, tileSide) {
    Object.assign(this, { bounds, tileSide });
    this.fitBounds();
  }

  fitBounds() {
    const { x, y, width, height } = this.bounds;
    this.center = { x: x + width / 2, y: y + height / 2 };
    this.zoom = 1;
    this.render();
  }

  /** Centers the tile with top-left corner (x, y), with a margin that shows its neighbors. */
  zoomToTile({ x, y }) {
    this.center = { x: x + this.tileSide / 2, y: y + this.tileSide / 2 };
    this.zoom = 0.7 * this.getTileZoom();
    this.render();
  }

  /** Keeps `anchor` at its position on the screen. */
  zoomBy(factor, anchor = this.center) {
    const zoom = clampValue(this.zoom * factor, Viewport.MIN_ZOOM, 2 * this.getTileZoom());
    const ratio = this.zoom / zoom;
    this.center = {
      x: anchor.x + (this.center.x - anchor.x) * ratio,
      y: anchor.y + (this.center.y - anchor.y) * ratio,
    };
    this.zoom = zoom;
    this.render();
  }

  render() {
    const { x, y, width, height } = this.bounds;
    this.center.x = clampValue(this.center.x, x, x + width);
    this.center.y = clampValue(this.center.y, y, y + height);
    const [viewWidth, viewHeight] = [width / this.zoom, height / this.zoom];
    const viewBox = [this.center.x - viewWidth / 2, this.center.y - viewHeight / 2, viewWidth, viewHeight];
    this.element.setAttribute("viewBox", viewBox.join(" "));
    this.onChange(this.zoom * this.getFitScale());
  }
}

function clampValue(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}
