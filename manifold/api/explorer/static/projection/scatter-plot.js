// Draws a projection, at one scale on both axes, and lets the user zoom it and choose a point.

import { h, responsive, svg } from "../dom.js";
import { arrowhead, edgePath } from "../edges.js";
import { clipped, percent, shortId } from "../format.js";
import { hasModifier } from "../keyboard.js";
import { go, stateHref } from "../router.js";
import { outline } from "./groups.js";
import { placeLabels } from "./labels.js";
import { isStep, nextPoint } from "./navigation.js";
import { between, fit } from "./scales.js";

const CROWD = 200;
const REACH = 24;
const NAMES_LABELLED = 12;
const ZOOMS = { "+": 1.5, "=": 1.5, "-": 1 / 1.5 };

/** Gives the `element`, and `paint(groups)`, and `set({chosen, picked, hasEdges})`. */
export function drawPlane({ points, edges, explained }, onChoose) {
  const shown = {};
  const byId = new Map(points.map((point) => [point.state, point]));
  const radius = points.length > 1000 ? 2.75 : points.length > CROWD ? 3.5 : 4.5;
  const named = points.filter((point) => point.name).slice(0, NAMES_LABELLED);

  const dots = new Map(points.map((point) => [point, svg("path.point.mark")]));
  const dotLayer = svg("g");
  const arrows = edges.map(({ kind }) => edgePath(kind));
  const arrowLayer = svg("g", { class: edges.length > CROWD && "crowded" }, arrows);
  const labels = svg("g");
  const ring = svg("circle.ring", { r: radius + 5 });
  const axes = explained.map((share, n) =>
    svg("text.axis", {}, `PC ${n + 1}`, explained[0] > 0 && `, ${percent(share)}`),
  );
  const drawing = svg(
    "svg.plane",
    {
      tabindex: 0,
      role: "application",
      "aria-label":
        "The projection. Arrow keys choose a State, Page Down and Page Up visit each in turn, Enter opens it, plus and minus zoom.",
      onclick: (event) => choose(pointAt(event)),
      onpointermove: (event) => hover(pointAt(event)),
      onpointerleave: () => hover(undefined),
      onkeydown,
    },
    [arrowhead(), arrowLayer, dotLayer, ring, labels, axes],
  );

  let [width, height, fitted, hovered] = [0, 0, d3.zoomIdentity];
  const zoom = d3.zoom().scaleExtent([1, 200]).filter(isForThePlane).on("zoom", place);
  const selection = d3.select(drawing).call(zoom);
  const at = ({ x, y }) => d3.zoomTransform(drawing).apply(fitted.apply([x, -y]));

  function resize(room) {
    [width, height] = [room, Math.round(Math.min(room, Math.max(360, innerHeight - 230)))];
    selection.attr("width", width).attr("height", height);
    const frame = [
      [0, 0],
      [width, height],
    ];
    zoom.extent(frame).translateExtent(frame);
    fitted = fit(points, width, height);
    d3.select(axes[0])
      .attr("x", width / 2)
      .attr("y", height - 12);
    d3.select(axes[1]).attr("transform", `translate(16, ${height / 2}) rotate(-90)`);
    place();
    return drawing;
  }

  /** Grey marks lie beneath. The rest go by id, so that no one group covers the others. */
  function paint(groups) {
    const marks = new Map(groups.flatMap(({ members, mark }) => members.map((p) => [p, mark])));
    for (const [point, dot] of dots) {
      const mark = marks.get(point);
      dot.setAttribute("d", outline(mark, radius));
      dot.style.setProperty("--colour", mark.colour);
      dot.classList.toggle("hollow", Boolean(mark.isHollow));
    }
    const ordered = d3.sort(
      points,
      (point) => !marks.get(point).isMinor,
      (point) => point.state,
    );
    dotLayer.replaceChildren(...ordered.map((point) => dots.get(point)));
  }

  function place() {
    const picked = new Set(shown.picked?.members ?? points);
    const isFaded = (point) => !picked.has(point);
    for (const [point, dot] of dots) {
      centre(dot, at(point));
      dot.classList.toggle("faded", isFaded(point));
    }
    edges.forEach((edge, index) => {
      const [parent, child] = [byId.get(edge.parent), byId.get(edge.child)];
      arrows[index].setAttribute("d", between(at(parent), at(child), radius + 1.5));
      arrows[index].classList.toggle("faded", isFaded(parent) && isFaded(child));
    });
    arrowLayer.style.display = shown.hasEdges ? "" : "none";
    ring.style.display = shown.chosen ? "" : "none";
    if (shown.chosen) centre(ring, at(shown.chosen));
    label();
  }

  function label() {
    const labelled = new Set([shown.chosen, ...named, hovered].filter(Boolean));
    const marks = [...labelled].map((point) => ({
      at: at(point),
      text: point.name ? clipped(point.name, 24) : shortId(point.state),
      isNeeded: point === hovered || point === shown.chosen,
    }));
    labels.replaceChildren(...placeLabels(marks, points.map(at), width, height));
  }

  function pointAt(event) {
    const [x, y] = d3.pointer(event, drawing);
    const distance = (point) => Math.hypot(at(point)[0] - x, at(point)[1] - y);
    const nearest = d3.least(points, distance);
    return distance(nearest) <= REACH ? nearest : undefined;
  }

  function hover(point) {
    if (point === hovered) return;
    hovered = point;
    drawing.style.cursor = point ? "pointer" : "";
    label();
  }

  function choose(point) {
    set({ chosen: point });
    onChoose(point);
  }

  function zoomBy(factor) {
    selection.call(zoom.scaleBy, factor, shown.chosen && at(shown.chosen));
  }

  function onkeydown(event) {
    if (hasModifier(event)) return;
    if (isStep(event.key)) {
      choose(nextPoint(points, shown.chosen, event.key));
      selection.call(zoom.translateTo, ...fitted.apply([shown.chosen.x, -shown.chosen.y]));
    } else if (event.key in ZOOMS) zoomBy(ZOOMS[event.key]);
    else if (event.key === "Enter" && shown.chosen) go(stateHref(shown.chosen.state));
    else if (event.key === "Escape") choose(undefined);
    else return;
    event.preventDefault();
  }

  function set(changes) {
    Object.assign(shown, changes);
    place();
  }

  const button = (text, name, key) =>
    h("button", { "aria-label": name, onclick: () => zoomBy(ZOOMS[key]) }, text);
  const buttons = h("div.zoom", {}, button("+", "Zoom in", "+"), button("−", "Zoom out", "-"));
  return { element: h("div.projection", {}, responsive(resize), buttons), paint, set };
}

/** Until the plane is zoomed, one finger scrolls the page. */
function isForThePlane(event) {
  if (event.type === "touchstart") return event.touches.length > 1 || d3.zoomTransform(this).k > 1;
  return !event.button;
}

function centre(mark, [x, y]) {
  mark.setAttribute("transform", `translate(${x}, ${y})`);
}
