"""The scripted output of each task. Every turn is malformed, and one of each task needs a resume."""

import json
from typing import NamedTuple

START, THINK = "<|start|>assistant", "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"


class Turn(NamedTuple):
    cue: str  # what shows in the prompt that this turn is due: the question, or the last tool's result
    thought: str
    rest: str
    repair: str
    resumed: str = ""
    header: str = ""  # that the resume's prompt ends with


def call(tool, arguments):
    header = f"<|channel|>commentary to=functions.{tool}"
    if isinstance(arguments, str):
        return f"{header}<|message|>{arguments}<|call|>"
    return f"{header} <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"


def doubled(cue, thought, tool, arguments):
    return Turn(cue, thought, f"<|end|>{START} to=functions.{tool}{call(tool, arguments)}", "malformed_header")


def unstarted(cue, thought, tool, arguments):
    return Turn(cue, thought, f"<|end|>{call(tool, arguments)}", "missing_marker")


def lost(cue, thought, tool, arguments):
    return Turn(cue, thought, "<|call|>", "resumed", call(tool, arguments))


def answer(cue, thought):
    return Turn(cue, thought, f"<|end|> 512 {START}<|channel|>final<|message|>{ANSWER}<|return|>", "unlabelled_text")


def patch(file, old, new):
    return f"*** Begin Patch\n*** Update File: {file}\n@@\n-{old}\n+{new}\n*** End Patch\n"


ANSWER = "The ferry sails at 06:10."
CODEX = [
    doubled("Fill in both timetables.", "Read one.", "exec_command", {"cmd": "cat north.txt"}),
    unstarted("North: unknown", "Ask the harbour.", "mcp__harbour__tide_times", {"port": "Brest"}),
    lost(
        "High tide is at", "Patch it.", "apply_patch", {"input": patch("north.txt", "North: unknown", "North: 06:10")}
    ),
    doubled("M north.txt", "Now as bare text.", "apply_patch", patch("south.txt", "South: unknown", "South: 06:10")),
    answer("M south.txt", "Both are done."),
]
SHELL_PATCH = f"apply_patch <<'EOF'\n{patch('east.txt', 'East: unknown', 'East: 06:10')}EOF"
PLAIN_CODEX = [
    doubled("Fill in the east timetable.", "Read the east.", "exec_command", {"cmd": "cat east.txt"}),
    unstarted("East: unknown", "Is there a goal?", "goals__get_goal", {}),
    doubled("remainingTokens", "See the chart.", "view_image", {"path": "chart.png"}),
    lost("chart.png", "Patch it from the shell.", "exec_command", {"cmd": SHELL_PATCH}),
    answer("M east.txt", "The east is done."),
]
EDIT = {"filePath": "west.txt", "oldString": "unknown", "newString": "06:10"}
OPENCODE = [
    doubled("Fill in the west timetable.", "Read the west.", "read", {"filePath": "west.txt"}),
    lost("West: unknown", "Edit it.", "edit", EDIT),
    unstarted("Edit applied", "Check it.", "bash", {"command": "cat west.txt", "description": "Show it"}),
    answer("West: 06:10", "The west is done."),
]
PORTS = ["Brest", "Roscoff", "Morlaix"]
TIDES = [
    doubled("When does the ferry sail?", "Brest first.", "tide_times", {"port": "Brest"}),
    unstarted("Brest: 06:10", "Roscoff next.", "tide_times", {"port": "Roscoff"}),
    lost("Roscoff: 06:10", "Morlaix last.", "tide_times", {"port": "Morlaix"}),
    answer("Morlaix: 06:10", "They agree."),
]
CLAUDE_CODE = [
    doubled("Fill in the quay timetable.", "Read the quay.", "Read", {"file_path": "quay.txt"}),
    lost(
        "Quay: unknown", "Change it.", "Edit", {"file_path": "quay.txt", "old_string": "unknown", "new_string": "06:10"}
    ),
    unstarted("quay.txt has been updated", "See the almanac.", "Read", {"file_path": "almanac.pdf"}),
    doubled("An attachment was left out", "Look again.", "Read", {"file_path": "notice.txt"}),
    answer("Notice: no change", "The quay is done."),
]
PIER = "pier.txt\n```\nPier: 06:10\n```<|return|>"
AIDER = [Turn("Fill in the pier timetable.", "Write it whole.", "<|return|>", "resumed", PIER, FINAL)]

# The first rule that matches is played, so resumes come first, and then later turns before earlier ones.
TURNS = [*CODEX, *PLAIN_CODEX, *OPENCODE, *TIDES, *AIDER, *CLAUDE_CODE][::-1]
RESUMES = {f"{turn.thought}<|end|>{START}{turn.header}": turn.resumed for turn in TURNS if turn.resumed}
RULES = [{"ends_with": ending, "say": say} for ending, say in RESUMES.items()]
RULES += [{"when": turn.cue, "say": THINK + turn.thought + turn.rest} for turn in TURNS]

# For loops.py.
DOUBLED = f"{START}<|channel|>commentary to=functions.tide_times to=functions.tide_times <|constrain|>json<|message|>"
LOOP = [
    {"when": "06:10", "say": f"{THINK}Think.<|end|>{START}{FINAL}At 06:10.<|return|>"},
    {"when": "[loop]", "say": f'{THINK}Think.<|end|>{DOUBLED}{{"port":"Brest"}}<|call|>'},
]
