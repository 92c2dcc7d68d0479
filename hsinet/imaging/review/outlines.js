// The geometry of dragging a closed outline. Points are [x, y] in the scan's own pixels.

const TURN = 2 * Math.PI;
const PIECES = 720; // a dragged outline is cut into about this many segments, so that it can follow the pointer
const STEEP = 2; // a pointer that moves this many times faster along a ray than across it is pulling, not tracing

export const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const interpolate = (from, to, share) => from.map((value, axis) => value + share * (to[axis] - value));
const edgesOf = (outline) => outline.map((from, i) => [from, outline[(i + 1) % outline.length]]);
const meanOf = (points) => [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
const wrapPositive = (angle) => angle - TURN * Math.floor(angle / TURN); // to 0 ... 2π
const wrapSigned = (angle) => angle - TURN * Math.round(angle / TURN); // to −π ... π

// The distance from a point to the nearest side of a closed outline.
export function gapToOutline(point, outline) {
  const gaps = edgesOf(outline).map(([from, to]) => {
    const [dx, dy] = [to[0] - from[0], to[1] - from[1]];
    const along = ((point[0] - from[0]) * dx + (point[1] - from[1]) * dy) / (dx * dx + dy * dy || 1);
    return distance(point, interpolate(from, to, Math.min(Math.max(along, 0), 1)));
  });
  return Math.min(...gaps);
}

// Where to write each tissue's name on a disc, as points by name. "sapwood" goes where the sapwood is widest.
export function tissuePlaces(outer, heartwood, pith) {
  const middle = meanOf(outer);
  if (!heartwood) return { sapwood: interpolate(middle, outer.reduce((a, b) => (b[1] < a[1] ? b : a)), 0.5) };
  const angle = (point) => Math.atan2(point[1] - pith[1], point[0] - pith[0]);
  const best = (items, score) => items.map((item) => [score(item), item]).reduce((a, b) => (b[0] > a[0] ? b : a))[1];
  const pairs = outer
    .filter((_, i) => i % Math.ceil(outer.length / 24) === 0)
    .map((edge) => [best(heartwood, (point) => -Math.abs(wrapSigned(angle(point) - angle(edge)))), edge]);
  const width = ([inner, edge]) => distance(edge, pith) - distance(inner, pith);
  // A name is wide, so it fits best above or below the heartwood.
  const widest = best(pairs, (pair) => width(pair) * (0.3 + Math.abs(Math.sin(angle(pair[1])))));
  const places = { heartwood: interpolate(pith, best(heartwood, (point) => -point[1]), 0.5) };
  return width(widest) > 0 ? { ...places, sapwood: interpolate(...widest, 0.5) } : places;
}

// One drag of an outline. The result depends on the outline as it was picked up and on the pointer's path,
// never on how many events reported that path.
export class Trace {
  path = []; // the pointer, as angles that do not wrap and radii

  // `start` is where the outline was picked up. Rays within about `reach` radians of the path's ends follow them.
  // A sideways movement of up to `waver` pixels counts as an unsteady hand, and not as tracing.
  constructor(outline, pith, start, reach, waver) {
    Object.assign(this, { reach, waver });
    const points = subdivide(outline);
    this.centre = centreOf(points, pith);
    this.rays = points.map((point) => this.polar(point));
    this.extend(this.polar(start));
  }

  // The whole outline, scaled to pass through the point.
  scaledTo(point) {
    const stretch = this.stretchTo(this.polar(point));
    return this.outline(({ radius }) => radius * stretch);
  }

  // The outline that lies on the path so far, and eases back to where it was beyond the path's ends.
  tracedTo(point) {
    this.extend(this.polar(point));
    const [first, last] = [Math.min, Math.max].map((pick) => {
      const angle = pick(...this.path.map((passed) => passed.angle));
      const end = this.path.findLast((passed) => passed.angle === angle);
      return { angle, stretch: this.stretchTo(end) };
    });
    return this.outline(({ angle, radius }) => {
      const [before, after] = [wrapPositive(first.angle - angle), wrapPositive(angle - last.angle)];
      const follows = (gap, other) => (Math.exp(-0.5 * (gap / this.reach) ** 2) * other) / (gap + other);
      if (before + after === 0) return radius * last.stretch;
      const eased = first.stretch ** follows(before, after) * last.stretch ** follows(after, before);
      return this.crossing(angle) ?? radius * eased;
    });
  }

  // Add a polar point to the pointer's path. Recent points that only pulled along the same ray are dropped.
  extend(next) {
    const { path } = this;
    if (path.length) next.angle = path.at(-1).angle + wrapSigned(next.angle - path.at(-1).angle);
    const across = (passed) => Math.abs(passed.angle - next.angle) * next.radius;
    const nearby = path.splice(path.findLastIndex((passed) => across(passed) > this.waver) + 1);
    path.push(...nearby.filter((passed) => Math.abs(passed.radius - next.radius) < STEEP * across(passed)), next);
  }

  // The radius at which the pointer's path last crossed the ray at `angle`; null if it never did.
  crossing(angle) {
    for (let i = this.path.length - 1; i > 0; i--) {
      const [from, to] = [this.path[i - 1], this.path[i]];
      const share = wrapSigned(angle - from.angle) / (to.angle - from.angle);
      if (!(share >= 0 && share <= 1)) continue;
      const [gone, left] = [share, 1 - share].map((part) => Math.sin(part * (to.angle - from.angle)));
      return Math.sin(to.angle - from.angle) / (left / from.radius + gone / to.radius); // on the straight line
    }
    return null;
  }

  // The factor by which the original outline must be scaled to pass through this polar point.
  stretchTo({ angle, radius }) {
    const gap = (ray) => Math.abs(wrapSigned(ray.angle - angle));
    return radius / this.rays.reduce((best, ray) => (gap(ray) < gap(best) ? ray : best)).radius;
  }

  // A point's angle and radius about the outline's centre.
  polar(point) {
    const [x, y] = this.centre;
    return { angle: Math.atan2(point[1] - y, point[0] - x), radius: Math.max(distance(point, this.centre), 1) };
  }

  // The outline's points, with each ray's new radius given by the function `radiusOf`.
  outline(radiusOf) {
    return this.rays.map((ray) => {
      const radius = radiusOf(ray);
      return [this.centre[0] + radius * Math.cos(ray.angle), this.centre[1] + radius * Math.sin(ray.angle)];
    });
  }
}

// A closed outline with points added along its sides, so that it has about PIECES even segments.
function subdivide(outline) {
  const edges = edgesOf(outline);
  const piece = edges.reduce((length, edge) => length + distance(...edge), 0) / PIECES;
  return edges.flatMap(([from, to]) => {
    const length = Math.max(Math.round(distance(from, to) / piece), 1) || 1;
    return Array.from({ length }, (_, i) => interpolate(from, to, i / length));
  });
}

// The centre of an outline's rays: the pith, or the outline's middle if the pith lies near its edge, as in a half disc.
function centreOf(points, pith) {
  const middle = meanOf(points);
  return distance(pith, middle) < gapToOutline(middle, points) / 2 ? pith : middle;
}
