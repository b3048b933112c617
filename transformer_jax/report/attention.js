const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const data = JSON.parse(byId("data").textContent);
for (const own of data.views) own.bytes = Uint8Array.from(atob(own.bytes), (c) => c.charCodeAt(0));

let view, tokens, pointed;

function weight(layer, head, query, key) {
  const [, heads, queries, keys] = view.shape;
  if (head < 0) return range(heads).reduce((sum, h) => sum + weight(layer, h, query, key), 0) / heads;
  return view.top * (view.bytes[((layer * heads + head) * queries + query) * keys + key] / 255) ** 2;
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function fillSide(name) {
  const side = byId(name), { labels, rtl } = view[name], patches = view.patches;
  side.replaceChildren();
  side.dir = rtl ? "rtl" : "ltr";
  let grid;
  return labels.map((label, index) => {
    if (patches && !label && !grid) {
      grid = add(side, "div", { className: "patches" });
      grid.style.backgroundImage = `url(${patches.picture})`;
      grid.style.gridTemplateColumns = `repeat(${patches.columns}, 1fr)`;
    }
    const token = add(grid ?? side, "span", { className: "token", textContent: label, dir: "auto", tabIndex: 0 });
    token.onmouseenter = token.onfocus = () => point(name, index);
    return token;
  });
}

// Shades the other side by the weights of one token, and draws a line for each.
function point(name, index) {
  pointed = [name, index];
  const layer = Number(byId("layer").value), head = Number(byId("head").value);
  const asks = name === "queries", own = tokens[name][index], others = tokens[asks ? "keys" : "queries"];
  const weights = others.map((_, i) => (asks ? weight(layer, head, index, i) : weight(layer, head, i, index)));
  const most = Math.max(...weights), stage = byId("stage").getBoundingClientRect();
  const anchor = (token, below) => {
    const box = token.getBoundingClientRect();
    return [box.x + box.width / 2 - stage.x, (below ? box.bottom : box.top) - stage.y];
  };
  for (const token of [...tokens.queries, ...tokens.keys]) {
    token.style.removeProperty("--weight");
    token.classList.toggle("chosen", token === own);
  }
  byId("lines").replaceChildren();
  others.forEach((other, i) => {
    const share = most ? weights[i] / most : 0;
    other.style.setProperty("--weight", view.patches ? Math.sqrt(share) : share);
    other.title = weights[i].toFixed(3);
    if (share < 0.05 || view.patches) return;
    const line = byId("lines").appendChild(document.createElementNS(byId("lines").namespaceURI, "line"));
    const [[x1, y1], [x2, y2]] = [anchor(own, asks), anchor(other, !asks)];
    const attributes = { x1, y1, x2, y2, opacity: share, "stroke-width": 1 + 2 * share };
    for (const [key, value] of Object.entries(attributes)) line.setAttribute(key, value);
  });
  byId("note").textContent =
    `Point at a token: the first set attends to the second. The largest weight here is ${most.toFixed(2)}.`;
  for (const canvas of document.querySelectorAll("canvas")) {
    canvas.classList.toggle("chosen", canvas.dataset.head === `${layer} ${head}`);
  }
}

function thumbnail(cell, layer, head) {
  const [, , height, width] = view.shape, canvas = add(cell, "canvas", { width, height });
  const image = new ImageData(width, height), first = (layer * view.shape[1] + head) * width * height;
  for (let i = 0; i < width * height; i++) image.data.set([8, 69, 148, view.bytes[first + i]], 4 * i);
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.scale = view.keys.rtl ? "-1 1" : "";
  canvas.dataset.head = `${layer} ${head}`;
  canvas.onclick = () => {
    [byId("layer").value, byId("head").value] = [layer, head];
    point(...pointed);
  };
}

function showView() {
  view = data.views[byId("view").value];
  const [layers, heads] = view.shape.map(range), table = byId("overview");
  const head = byId("head").value || (data.head ?? -1);
  byId("layer").replaceChildren(...layers.map((n) => new Option(view.firstLayer + n, n)));
  byId("head").replaceChildren(new Option("mean", -1), ...heads.map((n) => new Option(n, n)));
  [byId("layer").value, byId("head").value] = [view.layer ?? layers.at(-1), head];
  byId("stage").classList.toggle("pictures", Boolean(view.patches));
  tokens = { queries: fillSide("queries"), keys: fillSide("keys") };
  table.replaceChildren();
  const top = add(table, "tr");
  for (const textContent of ["", ...heads.map((n) => `head ${n}`)]) add(top, "th", { textContent });
  for (const layer of layers) {
    const row = add(table, "tr");
    add(row, "th", { textContent: `layer ${view.firstLayer + layer}` });
    for (const own of heads) thumbnail(add(row, "td"), layer, own);
  }
  point("queries", 0);
}

byId("view").replaceChildren(...data.views.map((own, n) => new Option(own.title, n)));
byId("view").value = data.views.length - 1;
byId("view").onchange = showView;
byId("layer").onchange = byId("head").onchange = window.onresize = () => point(...pointed);
showView();
