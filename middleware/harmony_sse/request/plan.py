"""Which requests go upstream for one client request: the first, an alternative to a refused one, a recovery.

A plan decides, and changes nothing: neither itself, nor the request, nor the turn. So it can run in a
thread, and a request that the upstream turns away leaves no trace. Only a `Numbering` grows, with each new text.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from ..base import schemas
from ..base.codec import Json, dumps, dumps_from, loads
from ..engines import Model, PromptField
from ..harmony.contract import Due
from ..harmony.markers import ID_OF, MARKER, MESSAGE
from ..harmony.read.tokens import TURN_START, Vocabulary
from ..harmony.tools import Tools
from ..settings import Settings
from . import history, recall
from .conversation import Conversation, Messages, Options, RawGeneration, RequestFormat, Tool
from .engine_prompt import Kept, after_last_user, kept_in, up_to_last_user
from .prompt import Library, Unrenderable, as_the_engine_reads, render_after, render_prompt, render_turn
from .refusals import NO_SUCH_ROUTE, REFUSED, Change, Changes, ErrorResponse
from .routing import Routing
from .upstream_request import Prepared, Progress, RecoveryStep, ShownPrompt, UpstreamRequest

_TIMED_OUT = (408, 504)
_ANY_OBJECT: Json = {"type": "object"}
_MAX_NAME = 128  # characters of a tool's name that a header is sure to hold
_Cure = Callable[[Messages], Messages]
_CURES_OF_HISTORY: dict[Change, _Cure] = {
    Change.DROP_REASONING_BESIDE_CONTENT: history.drop_reasoning_beside_content,
    Change.WRAP_ARGUMENTS: history.wrap_arguments,
}
# In this order, as each may undo part of the one before.
_CHANGES_OF_SPELLING = (
    Change.RENAME,
    Change.AVOID_REASONING_CONTENT,
    Change.AVOID_REASONING,
    Change.DESCRIBE_TOOLS,
    Change.EFFORT,
    Change.BUDGET,
    Change.WITHHOLD_EXCLUSION,
    Change.WITHHOLD_STOP,
    Change.WITHHOLD_CAP,
    Change.CONTENT_AS_TEXT,
    Change.EFFORT_AS_FIELD,
    Change.UNFORCE,
)


class Plan(Struct, frozen=True):
    body: bytes  # only the request's bytes are kept while the response streams
    format: RequestFormat
    options: Options
    settings: Settings
    model: Model
    library: Library | None
    routing: Routing
    vocabulary: Vocabulary | None  # of prompts and turns: the library's, or a numbering for an engine that takes text
    remembered: Mapping[int, str] = field(default_factory=dict)  # reasoning, by the place of its message

    def read(self, request: Json) -> Conversation:
        """A request for another model goes as it came, so its history is of no interest."""
        return self.format.read(request) if self.options.is_claimed_by_name else Conversation(request)

    def is_slow(self, conversation: Conversation) -> bool:
        """Whether `first` would take too long for the event loop."""
        renders = self.routing.begins_with_completions and self.routing.renders_prompt
        return renders or self._must_check_every_call or history.is_slow_to_clean(conversation)

    def first(self, conversation: Conversation) -> Prepared:
        routing = self.routing
        request = UpstreamRequest(self.format.route, self.body, may_resume=routing.may_resume, allowed=routing.changes)
        begins_raw = self._begins_raw(conversation)
        if begins_raw and routing.renders_prompt:
            with suppress(Unrenderable):
                return self._from_completions(conversation, request)
        if (begins_raw and not routing.renders_prompt) or routing.checks_prompt:
            return self._first_question(conversation, request)
        return self._for_own_route(conversation, request)

    def shown_in(self, answer: bytes) -> ShownPrompt:
        """Reads the 200 that a question has got."""
        shown = self.format.shown_in(answer)
        if not shown.text or self.vocabulary is None:
            return shown
        ids = self.vocabulary.read(shown.text)
        return shown._replace(prompt=ids) if tuple(ids[-len(TURN_START) :]) == TURN_START else shown

    def kept_in(self, prompt: str, question: UpstreamRequest) -> Kept:
        messages, _ = self._changed_history(self._conversation(), question.allowed)
        return kept_in(prompt, messages)

    def cured_question(self, refused: UpstreamRequest, error: ErrorResponse) -> Prepared | None:
        """Where the client's history is at fault. It would keep every later turn off the raw route."""
        conversation = self._conversation()
        tried = (*refused.refused, refused.made)
        for alternative in error.alternatives(refused.made, conversation.request) if error.may_be_a_refusal else ():
            request = replace(refused, allowed=refused.allowed | alternative.changes, refused=tried)
            prepared = self._first_question(conversation, request)
            if prepared.request.made not in tried:
                return prepared
        return None

    def shorter_question(self, question: UpstreamRequest, is_bridged: bool) -> Prepared | None:
        """Without the reasoning that the engine alone would not have read. None where it has none."""
        added = question.made & ({Change.RESTORE} if is_bridged else {Change.RESTORE, Change.RENAME})
        if not added:
            return None
        return self._first_question(self._conversation(), replace(question, allowed=question.allowed - added))

    def after_question(self, question: UpstreamRequest, shown: ShownPrompt) -> Prepared:
        """The first generation, now that the upstream has been asked for its prompt."""
        conversation = self._conversation()
        request = replace(question, route=self.format.route, is_question=False, is_our_choice=False, refused=())
        if not (shown.prompt or shown.text):
            request = replace(request, question_status=shown.status, allowed=self.routing.changes)
            return self._for_own_route(conversation, request)
        request = replace(request, prompt_size=shown.size, continues_answer=shown.is_in_an_answer)
        loses_nothing = shown.has_ids  # on the chat route, after all
        if shown.prompt and not loses_nothing and not self.routing.renders_prompt and self._begins_raw(conversation):
            with suppress(Unrenderable):
                return self._from_completions(conversation, request, shown.prompt)
        return self._for_own_route(conversation, request)

    def instead(self, refused: UpstreamRequest, error: ErrorResponse) -> Prepared | None:
        """What to send when the upstream has refused the first request, or an alternative to it."""
        if not refused.is_raw:
            return self._alternative(refused, error) if error.may_be_a_refusal else None
        if smaller := self.with_smaller_budget(refused, error):
            return smaller
        is_refused = error.status in (*REFUSED, *NO_SUCH_ROUTE)
        may_have_generated = error.status in _TIMED_OUT
        if may_have_generated or not (is_refused or refused.is_our_choice):
            return None
        request = UpstreamRequest(self.format.route, self.body, allowed=refused.allowed)
        return self._for_own_route(self._conversation(), replace(request, completions_status=error.status))

    def with_smaller_budget(self, refused: UpstreamRequest, error: ErrorResponse) -> Prepared | None:
        """The same request to the raw route once more, where the refusal names a limit."""
        prompt = refused.prompt
        if prompt is None or refused.context:
            return None
        context = error.context_for(len(prompt) + len(refused.turn_ids) + (refused.budget or 0))
        return None if context is None else self._once_more(replace(refused, context=context))

    def without_schema(self, refused: UpstreamRequest) -> Prepared | None:
        """The same resume, for an engine that has refused its constraint."""
        return self._once_more(replace(refused, schema=None))

    def steps(self, first: UpstreamRequest, progress: Progress) -> list[RecoveryStep]:
        """The recoveries that apply, best first. `first` is the request that the upstream accepted."""
        options = self.options
        is_out_of_budget = options.budget is not None and progress.spent >= options.budget
        if options.choices > 1 or is_out_of_budget:
            return []
        steps: list[RecoveryStep] = []
        can_have_prompt = self._has_prompt(progress) or self._may_ask(first, progress)
        is_turn_known = progress.ids is not None or progress.text is not None
        if first.may_resume and can_have_prompt and is_turn_known:
            steps.append("resume")
        if options.may_be_retried and progress.is_worth_a_retry and not progress.is_committed:
            steps.append("retry")
        return steps

    def recover(self, step: RecoveryStep, first: UpstreamRequest, progress: Progress) -> Prepared | None:
        """The request for a step, or a question that has to come before it. None where it proves impossible."""
        request = UpstreamRequest(self.format.route, self.body, step=step, allowed=first.allowed, context=first.context)
        request = replace(request, prompt_size=first.prompt_size if step == "resume" else 0)
        if step == "retry":
            if first.is_our_choice and not progress.spent:
                request = replace(request, completions_status=200)
            return self._for_own_route(self._conversation(), request, 0 if progress.is_our_doing else progress.spent)
        if not self._has_prompt(progress):
            return self._question_before_resume(first)
        try:
            return self._resume(request, progress)
        except Unrenderable:
            return None

    def _conversation(self) -> Conversation:
        return self.read(loads(self.body))

    def _begins_raw(self, conversation: Conversation) -> bool:
        if not self.routing.begins_with_completions or not all(message.is_plain for message in conversation.messages):
            return False
        if self._must_check_every_call and not all(map(_can_be_checked, conversation.tools)):
            return False
        return self.format.is_kept_by_completions(conversation.request, self.model.engine)

    @property
    def _must_check_every_call(self) -> bool:
        return self.model.engine.checks_every_call and self.options.tools.offered

    def _has_prompt(self, progress: Progress) -> bool:
        return bool(progress.prompt) or self.routing.renders_prompt

    def _may_ask(self, first: UpstreamRequest, progress: Progress) -> bool:
        """Not where the same question has been put already, and the reply came without a prompt."""
        was_put = self.model.engine.prompt_field is PromptField.WITH_IDS and first.tap is not None
        is_in_vain = was_put and progress.spent > 0
        return self.routing.may_ask_for_prompt and Change.PROMPT in first.allowed and not is_in_vain

    def _first_question(self, conversation: Conversation, request: UpstreamRequest) -> Prepared:
        engine = self.model.engine
        fields, made = self._changed(conversation, request.allowed)
        route = engine.prompt_route or self.format.route
        # The chat route is shown every message, as a gateway may refuse or redact any of them.
        omitted = after_last_user(conversation.messages) if engine.prompt_route and engine.damages_history else ()
        question = self.format.as_question(fields, engine, route, omitting=len(omitted))
        request = replace(request, route=route, made=made, is_question=True, is_our_choice=True)
        return Prepared(request, dumps(question))

    def _question_before_resume(self, first: UpstreamRequest) -> Prepared:
        """It takes the chat route if it can, so that a gateway sees it."""
        engine = self.model.engine
        route = engine.prompt_route if engine.prompt_field is PromptField.NONE else self.format.route
        fields, _ = self._changed(self._conversation(), first.allowed)
        question = self.format.as_question(fields, engine, route)
        return Prepared(UpstreamRequest(route, self.body, step="resume", is_question=True), dumps(question))

    def _alternative(self, refused: UpstreamRequest, error: ErrorResponse) -> Prepared | None:
        conversation = self._conversation()
        tried = (*refused.refused, refused.made)
        for alternative in error.alternatives(refused.made, conversation.request):
            may_ask = refused.allowed & {Change.PROMPT} if alternative.changes else frozenset()  # for a resume, later
            request = replace(
                refused, allowed=alternative.changes | may_ask, refused=tried, limitation=alternative.limitation
            )
            prepared = self._for_own_route(conversation, request)
            if prepared.request.made not in tried:
                return prepared
        return None

    def _changed(self, conversation: Conversation, allowed: Changes) -> tuple[Json, Changes]:
        """The request with the allowed changes, and those of them that it needed."""
        engine = self.model.engine
        messages, made = self._changed_history(conversation, allowed)
        fields = self.format.with_history(conversation, messages, engine) if made else conversation.request
        for change in _CHANGES_OF_SPELLING:
            changed = self.format.with_change(fields, change, allowed, engine) if change in allowed else None
            if changed is not None:
                fields = changed
                made.add(change)
        return fields, frozenset(made)

    def _changed_history(self, conversation: Conversation, allowed: Changes) -> tuple[Messages, set[Change]]:
        messages = conversation.messages
        if Change.HISTORY in allowed:
            messages = history.clean(conversation, self.options.tools, self.settings)
        made = set() if messages == conversation.messages else {Change.HISTORY}
        cures: dict[Change, _Cure] = {
            Change.RESTORE: partial(recall.restore, reasoning=self.remembered),
            **_CURES_OF_HISTORY,
        }
        for change, cure in cures.items():
            if change in allowed and (cured := cure(messages)) != messages:
                messages = cured
                made.add(change)
        return messages, made

    def _for_own_route(self, conversation: Conversation, request: UpstreamRequest, spent: int = 0) -> Prepared:
        fields, made = self._changed(conversation, request.allowed)
        budget = self.options.budget
        if budget and spent:
            budget -= spent
            fields = self.format.with_budget(fields, budget)
        continues_answer = request.continues_answer or conversation.continues_last_message
        request = replace(request, made=made, budget=budget, continues_answer=continues_answer)
        return self._prepared(fields, request, conversation.request)

    def _from_completions(
        self, conversation: Conversation, request: UpstreamRequest, shown: Sequence[int] = ()
    ) -> Prepared:
        fields, made = self._changed(conversation, request.allowed)
        prompt = self._with_latest_turns(shown, fields) if shown else self._render(fields)
        request = replace(request, made=made, is_our_choice=self.settings.source == "auto")
        return self._for_completions(fields, self._with_size_of(prompt, request), prompt)

    def _with_size_of(self, prompt: Sequence[int], request: UpstreamRequest) -> UpstreamRequest:
        """A text that is numbered here has more tokens than ids."""
        return request if self.model.engine.takes_text else replace(request, prompt_size=len(prompt))

    def _resume(self, request: UpstreamRequest, progress: Progress) -> Prepared:
        fields, made = self._changed(self._conversation(), request.allowed)
        prompt = progress.prompt or self._render(fields)
        request = self._with_size_of(prompt, replace(request, made=made))
        if progress.ids is not None and progress.due is None:
            request = replace(request, continues_ids=True, turn_ids=array("I", progress.ids), spent=progress.spent)
            return self._for_completions(fields, request, prompt)
        vocabulary = self.vocabulary
        if progress.text is None or vocabulary is None:
            raise Unrenderable("turn")
        turn = render_turn(progress.text, vocabulary, room=self.model.context - len(prompt))
        # Without ids, only the text tells how many tokens the failed generation had.
        failed_tokens = len(turn) if progress.ids is None else 0
        spent = max(progress.spent, progress.spent_earlier + failed_tokens)
        due = progress.due or (Due() if progress.must_answer_next else None)
        header = _header_for(due, self.options.tools, vocabulary) if due else []
        request = replace(request, header=header, turn_ids=header, failed_tokens=failed_tokens, spent=spent)
        if progress.due:
            request = replace(request, is_for_contract=True, schema=self._schema_for(progress.due, fields))
        return self._for_completions(fields, request, [*prompt, *(progress.ids or ()), *turn])

    def _once_more(self, request: UpstreamRequest) -> Prepared | None:
        """For the raw route, from the prompt that the request had before."""
        fields, _ = self._changed(self._conversation(), request.allowed)
        try:
            return self._for_completions(fields, request, request.prompt or ())
        except Unrenderable:
            return None

    def _schema_for(self, due: Due, fields: Json) -> Json | None:
        """An engine gets no schema that is unfit to be used here: it might fetch something, or take long."""
        format = self.options.contract.format
        if not self.model.engine.schema_field or len(due.tools) > 1:
            return None
        if not due.tools:
            return schemas.readable(format.schema) if format else None
        parameters = {tool.name: tool.parameters for tool in self.format.read(fields).tools}
        (name,) = due.tools
        return schemas.readable(schemas.as_bytes(parameters.get(name))) or _ANY_OBJECT

    def _for_completions(self, fields: Json, request: UpstreamRequest, prompt: Sequence[int]) -> Prepared:
        engine = self.model.engine
        ids = [*prompt, *request.turn_ids]
        budget = self._budget_after(ids, request)
        as_sent = self.vocabulary.as_prompt(ids) if engine.takes_text and self.vocabulary else ids
        completion = self.format.as_completion(
            fields, engine, RawGeneration(as_sent, budget, request.spent, request.schema)
        )
        if completion is None or (budget is not None and budget < 1):
            raise Unrenderable("context")
        request = replace(request, route=engine.raw_route, budget=budget, prompt=array("I", prompt))
        return self._prepared(completion, request)

    def _budget_after(self, ids: Sequence[int], request: UpstreamRequest) -> int | None:
        """Engines that take ids default to a few tokens. The others have the same default as on chat."""
        budgets = [self.options.budget - request.spent] if self.options.budget else []
        if not self.model.engine.takes_text:
            budgets.append((request.context or self.model.context) - len(ids))
        return min(budgets, default=None)

    def _prepared(self, fields: Json, request: UpstreamRequest, original: Json | None = None) -> Prepared:
        """Adds the tap, and what else is asked for our sake. What is left of the `original` keeps its bytes."""
        tap = self.routing.tap_on(request.route) if Change.TAP in request.allowed else None
        made = request.made
        if tap and (tapped := self.format.with_tap(fields, tap)):
            fields = tapped
            made |= {Change.TAP}
        for change in self.routing.additions_on(request.route, tap):
            is_allowed = change in request.allowed
            if is_allowed and (changed := self.format.with_change(fields, change, made, self.model.engine)):
                fields = changed
                made |= {change}
        request = replace(request, tap=tap, vocabulary=self.vocabulary if tap else None, made=made)
        return Prepared(request, dumps_from(fields, original, self.body) if original else dumps(fields))

    def _render(self, fields: Json) -> list[int]:
        if self.library is None or not self.routing.renders_prompt:
            raise Unrenderable("library")
        engine = self.model.engine
        conversation = as_the_engine_reads(self.format.read(fields), self.options, engine)
        ids = render_prompt(conversation, engine, self.library, self.model.context)
        if not engine.takes_text or self.vocabulary is None:
            return ids
        if MARKER.search(self.library.vocabulary.decode(ids).decode(errors="replace")):
            raise Unrenderable("a spelled marker")  # sent as text, it would become a real one
        return self.vocabulary.read(self.library.vocabulary.as_prompt(ids))

    def _with_latest_turns(self, shown: Sequence[int], fields: Json) -> Sequence[int]:
        """Templates drop or damage what follows the last user message, so that is rendered here."""
        engine = self.model.engine
        if not engine.damages_history:
            return shown
        if self.library is None or shown[-1] == ID_OF[MESSAGE]:  # a raw turn is read as beginning in a header
            raise Unrenderable("template")
        messages = as_the_engine_reads(self.format.read(fields), self.options, engine).messages
        later = after_last_user(messages)
        if not later:
            return shown
        head = shown if engine.prompt_route else up_to_last_user(shown, messages, self.library.vocabulary)
        return shown if head is None else render_after(head, later, engine, self.library, self.model.context)


def _can_be_checked(tool: Tool) -> bool:
    return not tool.parameters or schemas.readable(schemas.as_bytes(tool.parameters)) is not None


def _header_for(due: Due, tools: Tools, vocabulary: Vocabulary) -> list[int]:
    """It is read back as the model's own would be, so a name in it must come through that whole."""
    if any(len(name) > _MAX_NAME or "<|" in name for name in due.tools):
        raise Unrenderable("name")
    return vocabulary.header_for(due, tools)
