// Prints the JSON Schemas that zod makes for a broad set of tool parameters, in two drafts.
import { z } from "zod";

const point = z.object({ x: z.number(), y: z.number() });
const tree = z.object({
  name: z.string().max(4),
  get children() {
    return z.array(tree).max(1);
  },
});
const fields = {
  array: z.array(z.number().int()).min(1).max(3),
  any: z.any(),
  base64: z.base64(),
  catchall: z.object({ a: z.boolean() }).catchall(z.number()),
  cuid: z.cuid2(),
  date: z.iso.date(),
  datetime: z.iso.datetime(),
  default: z.string().max(5).default("x"),
  discriminated: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("a"), size: z.number() }),
    z.object({ kind: z.literal("b") }),
  ]),
  duration: z.iso.duration(),
  email: z.email(),
  emoji: z.emoji(),
  enum: z.enum(["low", "high"]),
  enumRecord: z.record(z.enum(["a", "b"]), z.number()),
  intersection: z.intersection(z.looseObject({ a: z.boolean() }), z.looseObject({ b: z.null() })),
  ipv4: z.ipv4(),
  literals: z.literal([1, "one", true]),
  lookahead: z.string().regex(/^(?=.*\d)\w{2,4}$/),
  multiple: z.number().multipleOf(0.5).min(0).max(4),
  never: z.never().optional(),
  nullable: z.string().max(5).nullable(),
  patternRecord: z.record(z.string().regex(/^k\d$/), z.boolean()),
  positive: z.number().int().positive().lt(10),
  record: z.record(z.string(), z.number()),
  regex: z.string().regex(/^[A-Z]{2}-\d{3}$/),
  startsWith: z.string().startsWith("id_").max(8),
  tree,
  tuple: z.tuple([z.string().max(3), point]),
  tupleRest: z.tuple([z.boolean()], z.number()),
  union: z.union([z.string().max(3), z.number(), point]),
  url: z.url(),
  uuid: z.uuid(),
};

const schemas = {};
for (const [name, value] of Object.entries(fields)) {
  for (const target of ["draft-2020-12", "draft-7"]) {
    schemas[`${name} ${target}`] = z.toJSONSchema(z.object({ value }), { target });
  }
}
console.log(JSON.stringify(schemas));
