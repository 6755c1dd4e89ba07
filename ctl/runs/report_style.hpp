// The style sheet of a run's report.
#pragma once

#include <string_view>

namespace agentgpu::ctl::runs {

inline constexpr std::string_view kReportStyle = R"(
:root { color-scheme: light dark; --page: #fff; --card: #f4f6f9; --ink: #1b2330; --soft: #5a6576;
  --rule: #dce1e9; --model: #1463d8; --tool: #0b7f62; --approval: #8a4fd3; --limit: #b36200;
  --bad: #cc2f3c; --signal: #b0338a; --idle: #8b95a5; }
@media (prefers-color-scheme: dark) { :root { --page: #12161c; --card: #1c222b; --ink: #e7ebf1;
  --soft: #9ea9b9; --rule: #323b48; --model: #62a4ff; --tool: #3cc79f; --approval: #b78cf5;
  --limit: #f5a04c; --bad: #ff7680; --signal: #f08ad0; --idle: #6c788a; } }
* { box-sizing: border-box; }
body { max-width: 1040px; margin: 0 auto; padding: 32px 20px 64px; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0 0 8px; font-size: 28px; line-height: 1.25; } h2 { margin: 36px 0 8px; font-size: 19px; }
p { margin: 6px 0; } a { color: inherit; text-decoration: none; }
.soft, .tiles span, .legend, .axis, .row > :last-child, .step header span { color: var(--soft); font-size: 13px; }
.model { --hue: var(--model); } .tool, .good { --hue: var(--tool); } .approval { --hue: var(--approval); }
.limit, .open { --hue: var(--limit); } .failed, .bad { --hue: var(--bad); }
.user, .stopped, .backoff, .more, .sleep { --hue: var(--idle); } .receive { --hue: var(--signal); }
.pill, .label { display: inline-block; max-width: 100%; padding: 0 9px; border-radius: 11px; font-size: 13px; }
.step header .pill, .pill { color: var(--hue); border: 1px solid; font-weight: 600; }
.label { background: var(--card); }
.reason { margin: 12px 0; padding: 8px 14px; border-left: 3px solid var(--hue); background: var(--card); }
.tiles { display: grid; gap: 12px; margin-top: 20px; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); }
.tiles div { padding: 10px 14px; border-radius: 8px; background: var(--card); }
.tiles b { display: block; font-size: 22px; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin-bottom: 10px; }
.legend i { display: inline-block; width: 14px; height: 10px; margin-right: 6px; border-radius: 2px; }
.legend b { color: var(--ink); }
.legend i, .track i { background: var(--hue); }
:is(.legend, .track) :is(.approval, .limit, .backoff, .more, .sleep, .receive) { box-shadow: inset 0 0 0 1px var(--hue);
  background: repeating-linear-gradient(135deg, var(--hue) 0 2px, transparent 2px 5px); }
.chart { position: relative; --name: min(190px, 30vw); font-variant-numeric: tabular-nums; }
.row, .axis { position: relative; display: grid; grid-template-columns: var(--name) 1fr 64px; height: 24px;
  align-items: center; font-size: 13px; }
.row:hover, .row:focus { background: var(--card); }
.row > :first-child { padding: 0 8px 0 calc(4px + min(var(--depth, 0), 8) * 14px); overflow: hidden;
  white-space: nowrap; text-overflow: ellipsis; }
.row > :last-child { text-align: right; }
.track { position: relative; height: 100%; border-right: 1px solid var(--rule);
  background: linear-gradient(90deg, var(--rule) 1px, transparent 1px) 0 / 25%; }
.track i { position: absolute; top: 6px; height: 12px; min-width: 3px; border-radius: 2px; }
.track i.delegated { top: 10px; height: 4px; }
.axis .track { border: 0; background: none; }
.axis .track span { position: absolute; transform: translateX(-50%); white-space: nowrap; }
.pauses { position: absolute; inset: 24px 64px 0 var(--name); }
.pauses i { position: absolute; height: 100%; background: var(--card); border: dashed var(--idle); border-width: 0 1px; }
summary { cursor: pointer; } .part > summary { padding: 5px 0; border-top: 1px solid var(--rule); }
.step { margin: 10px 0 10px calc(min(var(--depth, 0), 8) * 24px); padding: 8px 14px; border-radius: 0 8px 8px 0;
  border-left: 3px solid var(--hue); background: var(--card); overflow: hidden; }
.step:target { outline: 2px solid var(--hue); }
.step header { display: flex; flex-wrap: wrap; gap: 0 10px; align-items: baseline; }
.step ul { margin: 4px 0; padding-left: 18px; }
.text, pre { max-height: 26em; margin: 4px 0 0; overflow: auto; white-space: pre-wrap; unicode-bidi: plaintext; }
pre { font: 13px/1.45 ui-monospace, monospace; tab-size: 4; } pre.arguments { color: var(--soft); unicode-bidi: isolate; }
@media (max-width: 600px) { .axis .track span:nth-child(even) { display: none; } }
@media print { .text, pre { max-height: none; } body { print-color-adjust: exact; } }
)";

}  // namespace agentgpu::ctl::runs
