const MOST_LISTED = 300;
const { groups } = data.rollouts;
const stepOf = (group) => `${group.held_out ? "evaluation " : ""}${group.step}`;
const rewardsOf = (group) => group.episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
const varies = (group) => new Set(rewardsOf(group)).size > 1;

function inRange({ reward }) {
  const [lowest, highest] = ["lowest", "highest"].map((id) => byId(id).valueAsNumber);
  return reward === null ? isNaN(lowest) && isNaN(highest) : !(reward < lowest) && !(reward > highest);
}

function token(text, logProb) {
  const span = element("span", "token", text);
  span.style.background = `rgba(249, 115, 22, ${0.6 * Math.min(logProb / Math.log(0.01), 1)})`;
  span.title = `log-probability ${logProb}, probability ${short(Math.exp(logProb))}`;
  return span;
}

function message({ role, text, calls, tokens, log_probs }) {
  const body = element("div", "text", tokens ? "" : text);
  tokens?.forEach((piece, index) => body.append(token(piece, log_probs[index])));
  return element("div", "", element("div", "role", role), body, ...calls.map((call) => element("div", "call", call)));
}

function episodeCard(episode, shared) {
  const { reward, advantage } = episode;
  const parts = Object.entries(episode.reward_parts || {}).map(([name, value]) => `${name} ${short(value)}`);
  const facts = [`${episode.length} tokens`, `ended by ${episode.end_reason}`, ...(parts.length > 1 ? parts : [])];
  return element(
    "div", `episode ${advantage > 0 ? "better" : advantage < 0 ? "worse" : ""}`,
    element("b", "", reward === null ? "unscored" : `reward ${short(reward)}`),
    advantage === null ? "" : `, advantage ${short(advantage)}`,
    element("div", "quiet", facts.join(" · ")),
    episode.error ? element("div", "call error", episode.error) : "",
    ...episode.messages.slice(shared).map(message),
  );
}

function showGroup(group, button) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  button.classList.add("chosen");
  const [first] = group.episodes;
  const differs = (each, index) => each.tokens || group.episodes.some((other) => other.messages[index]?.text !== each.text);
  const shared = Math.max(first.messages.findIndex(differs), 0);
  const prompt = first.messages.slice(0, shared);
  const columns = Object.entries(group.task || {}).filter(([, value]) => !prompt.some(({ text }) => text === value));
  byId("group").replaceChildren(
    element("div", "shared", ...prompt.map(message), ...columns.map(([name, text]) => message({ role: `column ${name}`, text, calls: [] }))),
    element("div", "episodes", ...group.episodes.filter(inRange).map((episode) => episodeCard(episode, shared))),
  );
}

function listGroups() {
  const [step, env] = [byId("step").value, byId("env").value];
  const matching = groups.filter((group) =>
    (!step || stepOf(group) === step) && (!env || group.env === env) && group.episodes.some(inRange)
    && (!byId("varied").checked || varies(group)));
  const buttons = matching.slice(0, MOST_LISTED).map((group) => {
    const rewards = rewardsOf(group);
    const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
    const asked = group.episodes[0].messages.find(({ role }) => role === "user")?.text ?? group.task_id;
    const facts = `${group.held_out ? "" : "step "}${stepOf(group)} · ${group.env} · reward ${short(mean)}`;
    const button = element("button", "", element("div", "", asked.slice(0, 120)), element("div", "quiet", facts));
    button.onclick = () => showGroup(group, button);
    return button;
  });
  byId("groups").replaceChildren(...buttons);
  byId("group").replaceChildren();
  (buttons[matching.findIndex(varies)] ?? buttons[0])?.click();
  byId("rollout-note").textContent = [
    `${matching.length} of ${groups.length} groups match${matching.length > MOST_LISTED ? `; the first ${MOST_LISTED} are listed` : ""}.`,
    data.rollouts.sampled ? "They are sampled from the run's; its rollouts/ and eval/ folders have all." : "",
    data.rollouts.has_tokens ? "" : "Tokens are not shaded, as the model's tokenizer.json is missing or damaged.",
  ].join(" ");
}

for (const [id, values] of [["step", groups.map(stepOf)], ["env", groups.map((group) => group.env)]]) {
  byId(id).append(new Option("all", ""), ...[...new Set(values)].map((value) => new Option(value, value)));
}
for (const id of ["step", "env", "lowest", "highest", "varied"]) byId(id).onchange = byId(id).oninput = listGroups;
listGroups();
