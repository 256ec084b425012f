// What each model is told. It is derived from the turns on the screen, so the two cannot disagree.
//
// A turn is `{text, images, columns}`. A column is `{model, replies, startsOver}`: it has several replies if tools
// were called, and it starts over if the user asked for an answer without the earlier turns.

import { isKept } from "./reply.js";

/** The messages to send for the last reply of `column`, which is in the last of `turns`. */
export function messagesFor(turns, column) {
  const earlier = seenBefore(turns, column).flatMap((turn) => exchange(turn, turn.replies.filter(isKept)));
  return [...earlier, ...exchange(turns.at(-1), column.replies.slice(0, -1), true)];
}

/** What the user should know about the history of `column`, which is in the last of `turns`. */
export function contextOf(turns, column) {
  const seen = seenBefore(turns, column);
  const missedLast = seen.at(-1)?.index !== turns.length - 2;
  return {
    unseen: missedLast ? turns.length - 1 - seen.length : 0, // said once, on the turn after the gap
    previous: seen.at(-1)?.replies[0],
  };
}

/** The earlier turns that this column's model has answered, since it last started over. */
function seenBefore(turns, { model, startsOver }) {
  if (startsOver) return [];
  const answered = turns.slice(0, -1).flatMap(({ text, images, columns }, index) => {
    const column = columns.find((each) => each.model === model);
    return column && isKept(column.replies[0]) ? [{ text, images, index, ...column }] : [];
  });
  return answered.slice(Math.max(0, answered.findLastIndex((turn) => turn.startsOver)));
}

/** Calls are sent only with their results and a reply to follow, or templates would refuse them. */
function exchange({ text, images = [] }, replies, isContinued = false) {
  const messages = replies.flatMap((reply, index) => {
    const said = { role: "assistant", content: reply.text, reasoning_content: reply.reasoning || undefined };
    if (index === replies.length - 1 && !isContinued) return [said];
    const results = reply.calls.map(({ id }, call) => ({ role: "tool", tool_call_id: id, content: reply.results[call] }));
    return [{ ...said, tool_calls: reply.calls }, ...results];
  });
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return [{ role: "user", content: images.length > 0 ? parts : text }, ...messages];
}
