"""What the user can switch in mid-session."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from clew.context.estimate import count_images
from clew.extension.api import ExtensionAPI
from clew.schema.commands import Arguments
from clew.schema.entries import MessageEntry, ModelChange, ThinkingLevelChange
from clew.schema.events import ThinkingLevelChanged
from clew.schema.models import Model, ThinkingLevel
from clew.workspace.permissions import Mode


class ModelArguments(Arguments, frozen=True):
    name: str | None = None
    default: bool = False


class ThinkingArguments(Arguments, frozen=True):
    level: ThinkingLevel | None = None


class PermissionArguments(Arguments, frozen=True):
    mode: Mode | None = None


class Choice(Struct, frozen=True, omit_defaults=True):
    model: str
    thinking: ThinkingLevel
    saved: bool = False  # as the default
    notes: list[str] = []  # what stands in the model's way

    def __str__(self) -> str:
        line = f"{self.model}, thinking {self.thinking}" + ". New sessions start with this model." * self.saved
        return "\n".join([line, *self.notes])


class Available(Struct, frozen=True):
    models: list[Model]

    def __str__(self) -> str:
        return "\n".join(model.name for model in self.models)


class Granted(Struct, frozen=True):
    mode: Mode
    sandbox: str | None
    rules: list[str]

    def __str__(self) -> str:
        return "\n".join([f"Mode: {self.mode}", f"Sandbox: {self.sandbox or 'none'}", *self.rules])


def install(api: ExtensionAPI) -> None:
    session = api.session

    def choice() -> Choice:
        return Choice(session.model.name, session.thinking if session.model.reasoning else "off")

    @api.command("model")
    async def model(arguments: ModelArguments) -> Choice:
        """Show the model, or switch to PROVIDER/ID. With --default, new sessions start with it too."""
        if arguments.name:
            session.model = await api.models.resolve(arguments.name)
            session.journal.append(ModelChange(session.model.provider, session.model.id))
        if arguments.default:
            from clew.features.conversation.default_model import save

            save(api.home / "config.toml", session.model.name)
        return replace(choice(), saved=arguments.default, notes=list(_consequences(api)))

    async def mind_images(prompt: MessageEntry) -> None:
        if count_images(prompt.message) and not (session.model.images or api.hooks.route):
            api.tell_user(f"{session.model.name} takes no images. They stay in the session, for a model that does.")

    api.hooks.after_prompt.append(mind_images)

    @api.command("models")
    async def models(arguments: Arguments) -> Available:
        """List the models that can be used."""
        return Available(await api.models.available())

    @api.command("thinking")
    async def thinking(arguments: ThinkingArguments) -> Choice:
        """Show or set how hard the model thinks."""
        if arguments.level:
            before, session.thinking = choice().thinking, arguments.level
            session.journal.append(ThinkingLevelChange(arguments.level))
            if choice().thinking != before:
                await session.listeners.emit(ThinkingLevelChanged(arguments.level))
        return choice()

    @api.command("permissions")
    async def permissions(arguments: PermissionArguments) -> Granted:
        """Show the permission mode and rules, or set the mode until Clew exits."""
        api.permissions.mode = arguments.mode or api.permissions.mode
        sandbox = await api.shell.backend() if api.permissions.sandbox_policy() else None
        return Granted(api.permissions.mode, sandbox, [str(rule) for rule in api.permissions.rules])


def _consequences(api: ExtensionAPI) -> Iterator[str]:
    session = api.session
    if not api.models.is_usable(provider := session.model.provider):
        yield f"There is no key for {provider} yet. `clew login {provider}` stores one."
    if (gauge := session.gauge).tokens > gauge.window:
        way = "The next prompt compacts it first." if session.compactor.settings.enabled else "Compact it first."
        yield f"The history has {gauge.tokens:,} tokens, and this model takes {gauge.window:,}. {way}"
    if not session.model.images and any(map(count_images, session.history.projection.messages)):
        yield "It takes no images, so it will not see those in the history."
