"""How a Chat Completions or Responses request becomes a prompt."""

from .models import gpt_version, is_other_vendors
from .prompt import Prompt
from .validation import Json, Refused, as_object, as_objects, as_parts, messages_of

_BREAKPOINT = "prompt_cache_breakpoint"
_TEXT_PARTS = ("text", "input_text", "output_text")


class OpenAIPrompt(Prompt):
    """A prompt, with the blocks at which a cache may write or look."""

    def __init__(self, *settings: object) -> None:
        super().__init__(*settings)
        self.breakpoints: list[int] = []
        self.message_ends: list[int] = []
        self.developer_end: int | None = None  # of the system and developer messages that lead
        self.latest_input_end: int | None = None  # of the last user message or tool result
        self._leading = True

    def append_tools(self, body: Json) -> None:
        for tool in as_objects(body.get("tools"), "tools"):
            self.append("tool", tool)

    def append_message(self, message: Json, path: str) -> None:
        if _BREAKPOINT in message:
            param = f"{path}.{_BREAKPOINT}"
            raise Refused(f"Unknown parameter: '{param}'.", param=param, code="unknown_parameter")
        role, is_result = message.get("role"), str(message.get("type")).endswith("_output")
        field = "output" if is_result and isinstance(message.get("output"), str | list) else "content"
        blocks_before = len(self.blocks)

        envelope = {key: value for key, value in sorted(message.items()) if value and key not in ("role", field)}
        if envelope.get("type") == "message":
            del envelope["type"]
        if envelope:
            self.append(role, envelope)
        for index, part in enumerate(as_parts(message.get(field), f"{path}.{field}")):
            self._append_part(role, part, f"{path}.{field}[{index}]")
        if len(self.blocks) == blocks_before:
            return

        self.message_ends.append(self.last)
        self._leading = self._leading and role in ("system", "developer")
        if self._leading:
            self.developer_end = self.last
        if is_result or role in ("user", "tool"):
            self.latest_input_end = self.last

    def _append_part(self, role: object, part: Json, path: str) -> None:
        bare = {key: value for key, value in sorted(part.items()) if key != _BREAKPOINT}
        self.append(role, part.get("text") if part.get("type") in _TEXT_PARTS else bare)
        if (marker := part.get(_BREAKPOINT)) is not None:
            param = f"{path}.{_BREAKPOINT}"
            if as_object(marker, param).get("mode") != "explicit":
                raise Refused(f"Invalid value for '{param}.mode': expected 'explicit'.", param=f"{param}.mode")
            self.breakpoints.append(self.last)


def _opening(body: Json, model: str, partition: object, settings: list[object]) -> OpenAIPrompt:
    """OpenAI writes the settings into its prompt. Other vendors were recorded reading on after they changed."""
    in_prompt = [] if is_other_vendors(model) else [body.get("parallel_tool_calls") is not False, *settings]
    prompt = OpenAIPrompt(model, partition, *in_prompt)
    prompt.append_tools(body)
    return prompt


def chat_prompt(body: Json, model: str, partition: object) -> OpenAIPrompt:
    prompt = _opening(
        body, model, partition, [body.get(name) for name in ("response_format", "reasoning_effort", "verbosity")]
    )
    for index, message in enumerate(messages_of(body)):
        prompt.append_message(message, f"messages[{index}]")
    return prompt


def responses_prompt(body: Json, model: str, partition: object) -> OpenAIPrompt:
    text, reasoning = as_object(body.get("text"), "text"), as_object(body.get("reasoning"), "reasoning")
    settings = [text.get("format"), reasoning.get("effort"), text.get("verbosity"), body.get("context_management")]
    prompt = _opening(body, model, partition, settings)

    instructions, items = body.get("instructions"), body.get("input")
    instructions_come_last = gpt_version(model) >= (6, 2)
    if instructions and not instructions_come_last:
        prompt.append_message({"role": "developer", "content": instructions}, "instructions")
    if stored_history := body.get("previous_response_id") or body.get("conversation"):
        prompt.append("history", stored_history)  # its text is not in the request, so it cannot be billed
    listed = [{"role": "user", "content": items}] if isinstance(items, str) else as_objects(items, "input")
    for index, item in enumerate(listed):
        prompt.append_message(item, f"input[{index}]")
    if instructions and instructions_come_last:
        prompt.append("developer", instructions)
    return prompt
