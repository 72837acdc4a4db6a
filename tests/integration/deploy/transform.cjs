// Reads [{frames, transformations}] and prints what Grafana's own code makes of each: frames of named columns.
const { JSDOM } = require("jsdom");
const { window } = new JSDOM("", { url: "http://localhost/" });
Object.assign(globalThis, { window, document: window.document });
const grafana = require("@grafana/data");

const registry = grafana.standardTransformersRegistry;
const known = new Map(Object.values(grafana.standardTransformers).map((one) => [one.id, one]));
registry.setInit(() => [...known].map(([id, transformation]) => ({ id, name: id, transformation })));

async function transform({ frames, transformations }) {
  transformations.forEach(({ id }) => registry.get(id)); // Grafana would skip an unknown one in silence
  const result = await new Promise((next, error) =>
    grafana.transformDataFrame(transformations, frames.map(grafana.toDataFrame)).subscribe({ next, error }),
  );
  return result.map((frame) =>
    Object.fromEntries(frame.fields.map((field) => [grafana.getFieldDisplayName(field, frame, result), field.values])),
  );
}

const cases = JSON.parse(require("fs").readFileSync(0, "utf8"));
Promise.all(cases.map(transform)).then((results) => console.log(JSON.stringify(results)));
