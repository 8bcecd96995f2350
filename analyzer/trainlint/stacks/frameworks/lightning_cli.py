"""`LightningCLI`: from config files and dotted flags to a model, a data module and a trainer.

Read from `cli.py` of Lightning 2.5.5, and compared with it in the tests.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from trainlint.model import Span
from trainlint.script.containers import Dict, List, get_or_none, perhaps
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Function, Partial
from trainlint.script.objects import Class, Instance, Slot
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.files import absolute, read_settings, with_exponents
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Hidden,
    Items,
    Native,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    or_else,
)
from trainlint.stacks.configs import nodes, omegaconf, targets
from trainlint.stacks.configs.nodes import Config, ConfigList
from trainlint.stacks.core.state import Modelled, RunState

_PARAMETERS = (
    *("model_class", "datamodule_class", "save_config_callback", "save_config_kwargs", "trainer_class"),
    *("trainer_defaults", "seed_everything_default", "parser_kwargs"),
)
_SUBCOMMANDS = ("fit", "validate", "test", "predict")
_SPEC = ("class_path", "init_args", "dict_kwargs")
_FILES = (".yaml", ".yml", ".json")
_DECIDING = ("accelerator", "devices", "num_nodes", "plugins", "precision", "strategy")
_LINKED = Hidden("the names among `init_args` that a link has set")
_DEFAULTED = "it has the default of its class"


class Parser(Modelled):
    """What `add_arguments_to_parser` is given. It keeps its calls, to be played back on the settings."""

    defaults = Slot(Items())
    links = Slot(Items())

    def call_set_defaults(self, call: Call) -> None:
        self.defaults = Items((*self.ev.elements(self.defaults).items, *call.args, Dict(call.keywords.items())))

    def call_add_argument(self, call: Call) -> None:
        if "default" in call.keywords and isinstance(flag := constant(call.args[-1] if call.args else NONE), str):
            self.call_set_defaults(Call([], {flag.lstrip("-"): call.keywords["default"]}))

    def call_link_arguments(self, call: Call) -> None:
        self.links = Items((*self.ev.elements(self.links).items, call))


class Settings:
    """One subcommand's, as its sources are read in turn."""

    def __init__(self, state: RunState, by_class: Sequence[str], interpolates: bool) -> None:
        self.ev, self.root, self.by_class, self.interpolates = state.ev, Config(state.ev), by_class, interpolates

    def read(self, source: Value, subcommand: str = "") -> None:
        """A file or a mapping. One that is given before the subcommand has a part for each."""
        content = self._content(source)
        content = get_or_none(content, subcommand) if subcommand else content
        if isinstance(content, Dict) and not content.open:
            for key, value in content.entries():
                self.set(str(key).split("."), value, content.key_spans.get(key))
        elif not is_none(content):
            self.root.invalidate(self.ev, doubt_of(content))

    def _content(self, source: Value) -> Value:
        if not isinstance(source, Const) or is_none(source):
            return source
        is_text = str(source.value).lstrip().startswith("{")
        content = omegaconf.guessed(source) if is_text else with_exponents(read_settings(self.ev, source, "any-yaml"))
        with self.ev.muted():  # A file's interpolations see that file alone.
            return _plain(self.ev, nodes.adopted(self.ev, content, None), self.interpolates)

    def set(self, keys: Sequence[str], value: Value, place: Span | Site | None = None) -> None:
        owner = self.root
        for key in keys[:-1]:
            owner = _arguments_of(owner, key)
            if not isinstance(inner := owner[key], Config):
                if not isinstance(inner, Const) and inner is not MISSING:
                    return owner.put(key, Unknown(doubt_of(inner)))
                owner.put(key, Dict([("class_path", inner)] if isinstance(constant(inner), str) else []))
            owner = cast(Config, owner[key])
        owner, key = _arguments_of(owner, keys[-1]), keys[-1]
        old, is_group = owner[key], owner is self.root and key in ("trainer", "model", "data", "optimizer")
        if is_group and str(constant(value)).endswith(_FILES):
            is_there = self.ev.process.workspace.is_file(absolute(self.ev, value) or "")
            value = self._content(value) if is_there else Unknown(f"{constant(value)} was not found")
        elif (_is_spec(old) or (is_group and key in self.by_class)) and isinstance(constant(value), str):
            value = Dict([("class_path", value)])
        if key.endswith("+"):
            return owner.put(key[:-1], Unknown("items are appended to it"))
        if key == "class_path" and old is not MISSING and constant(old) != constant(value):
            kept = _arguments_of(owner, "")
            self.ev.write(kept, OPEN, Unknown("the defaults of the earlier class may be kept"))
            for name, raw in kept.written():
                kept.put(name, perhaps(raw, "it is kept only if the new class takes it"))
        if not isinstance(value, Dict) or value.open:
            return owner.put(key, value, place)
        if not (is_group or key in _SPEC or _is_spec(value) or _is_spec(old)):
            # A dict is replaced, and a dataclass updated.
            old.invalidate(self.ev, "a later config replaces or updates it")
            return nodes.merge_entry(owner, key, place, value)
        if not isinstance(old, Config):
            owner.put(key, Dict([("class_path", old)] if isinstance(constant(old), str) else [], value.place), place)
        for name, item in sorted(value.entries(), key=lambda entry: entry[0] != "class_path"):
            self.set([*keys, *str(name).split(".")], item, value.key_spans.get(name))
        return None

    def get(self, path: str) -> Value:
        found: Value = self.root
        for key in path.split("."):
            found = nodes.select(found, f"init_args.{key}" if _is_spec(found) and key not in _SPEC else key)
        return found


def _is_spec(value: Value) -> bool:
    return isinstance(value, Dict) and ("class_path" in value.slots or "init_args" in value.slots)


def _arguments_of(owner: Config, key: str) -> Config:
    """`init_args` may be left out of a key."""
    if not _is_spec(owner) or key in _SPEC:
        return owner
    if not isinstance(owner["init_args"], Config):
        owner.put("init_args", Dict())
    return cast(Config, owner["init_args"])


class Cli(Modelled):
    given = Slot(Call())

    def call___init__(self, call: Call) -> None:
        ev, named = self.ev, dict(zip(_PARAMETERS, call.args, strict=False))
        self.given = replace(call, args=[], keywords=named | call.keywords)
        self.store({"parser": (parser := Parser(self.state, "lightning.LightningArgumentParser"))})
        for kind in ("default_arguments", "core_arguments", "arguments"):
            self._hook(f"add_{kind}_to_parser", parser)
        if "parser_class" in call.keywords or any(
            map(self.overrides, ("init_parser", "setup_parser", "_add_arguments"))
        ):
            parser.expose()
        self._hook("parse_arguments", parser, self.given.get(None, "args"))
        for name in ("before_instantiate_classes", "instantiate_classes", "after_instantiate_classes"):
            self._hook(name)
        if constant(self["subcommand"]) == "fit":
            self._hook("before_fit")
            keywords = {"model": or_else(self["model"], UNKNOWN), "datamodule": or_else(self["datamodule"], UNKNOWN)}
            runner = self if self.overrides("fit") else or_else(self["trainer"], UNKNOWN)
            ev.call_method(runner, "fit", Call([], keywords, call.site))
            self._hook("after_fit")

    def _hook(self, name: str, *args: Value) -> Value:
        return self.ev.call_method(self, name, Call(list(args), site=self.given.site))

    def call_add_arguments_to_parser(self, call: Call) -> None:
        pass

    call_before_instantiate_classes = call_after_instantiate_classes = call_add_arguments_to_parser
    call_add_default_arguments_to_parser = call_add_core_arguments_to_parser = call_add_arguments_to_parser
    call_before_fit = call_after_fit = call_add_arguments_to_parser

    def _option(self, name: str, default: Value = NONE) -> Value:
        """Keywords that a subclass passes on unseen are not taken to be among these."""
        return or_else(self.given.keywords.get(name, MISSING), default)

    def call_parse_arguments(self, call: Call) -> None:
        ev, parser, given = self.ev, self["parser"], call.get(1, "args")
        assert isinstance(parser, Parser)
        given = NONE if "args" not in self.given.keywords and isinstance(given, Either) else given
        words = command_line.words(ev) if is_none(given) else Items() if isinstance(given, Dict) else ev.elements(given)
        subcommand, flags, doubt = _split(words, self._option("run", TRUE).truth() is not False)
        options, by_class = self._option("parser_kwargs"), [*filter(self._takes_class, ("model", "data")), "optimizer"]
        settings = Settings(self.state, by_class, constant(get_or_none(options, "parser_mode")) == "omegaconf")
        settings.read(Dict([("trainer", self._trainer_defaults())]))
        for source in ev.elements(parser.defaults).items:
            settings.read(source)
        for level, part in ((options, subcommand), (get_or_none(options, subcommand), "")):
            files = get_or_none(level, "default_config_files")
            for file in ev.elements(files).items or (UNKNOWN,) * (files.truth() is not False):
                is_there = ev.process.workspace.is_file(absolute(ev, file) or "")
                settings.read(file if is_there else Unknown("a default config is not in the project"), part)
        settings.read(given if isinstance(given, Dict) else NONE, subcommand)
        for flag, value, is_early in flags:
            name = command_line.split_assignment(flag)[0]
            if name == "-c" or (len(name) > 3 and "--config".startswith(name)):
                settings.read(value, subcommand if is_early else "")
            elif name in ("-h", "--help", "--print_config") or name.endswith(".help"):
                ev.exit(NONE, call.site)
            else:
                settings.set(name.lstrip("-").split("."), omegaconf.guessed(value), omegaconf.last_key_span(flag))
        if parser.exposed or get_or_none(options, "default_env").truth() or (ev.cautious and self.given.more_keywords):
            doubt = doubt or "the parser has settings that are not followed"
        if doubt:
            settings.root.invalidate(ev, doubt)
        self._link(settings, ev.elements(parser.links))
        if settings.get("ckpt_path").truth() is not False and "ckpt_path" in settings.root.slots:
            settings.root["model"].expose()  # From 2.5.5, the checkpoint's hyperparameters are read too.
        nodes.leave_open(settings.root, _DEFAULTED)
        config = Config(ev)
        config.slots.update({"subcommand": Const(subcommand), subcommand: settings.root, OPEN: Unknown(_DEFAULTED)})
        self.store({"config": config if subcommand else settings.root, "subcommand": Const(subcommand or None)})

    def _takes_class(self, group: str) -> bool:
        given = self._option("datamodule_class" if group == "data" else "model_class")
        return is_none(given) or bool(self._option(f"subclass_mode_{group}", FALSE).truth())

    def _trainer_defaults(self) -> Value:
        defaults = self._option("trainer_defaults")
        return Dict() if is_none(defaults) else defaults

    def _link(self, settings: Settings, links: Items) -> None:
        for link in links.items:
            target = constant(link.get(1, "target")) if isinstance(link, Call) else None
            if not isinstance(link, Call) or not isinstance(target, str):
                settings.root.invalidate(self.ev, "an argument is linked to another")
                continue
            source, when = constant(link.get(0, "source")), constant(link.get(3, "apply_on", Const("parse")))
            is_copied = isinstance(source, str) and is_none(link.get(2, "compute_fn")) and when == "parse"
            value = settings.get(source) if is_copied else MISSING
            value = or_else(value, Unknown("it is linked to another argument"))
            owner, _, name = target.rpartition(".init_args.")
            if not owner or "." in name:
                settings.set(target.split("."), value)
                continue
            if isinstance(constant(path := settings.get(owner)), str):
                settings.set(owner.split("."), Dict([("class_path", path)]))
            if isinstance(spec := settings.get(owner), Config) and _is_spec(spec):
                arguments = _arguments_of(spec, name)
                linked = or_else(arguments[_LINKED], Items())
                self.ev.write(arguments, _LINKED, Items((*self.ev.elements(linked).items, Const(name))))
                arguments.put(name, value)

    def _group(self, name: str) -> Value:
        config, subcommand = self["config"], constant(self["subcommand"])
        root = config[subcommand] if subcommand and isinstance(config, Config) else config
        if not isinstance(root, Config) or (self.ev.cautious and root.has_gaps):
            return UNKNOWN
        return or_else(root[name], root[OPEN] if _is_doubted(root) else Config(self.ev))

    def call_instantiate_classes(self, call: Call) -> None:
        builder = _Builder(self.ev, self.given.site, self.base.rpartition(".cli.")[0].removesuffix(".utilities"))
        for name, group in (("datamodule", "data"), ("model", "model")):
            settings, cls = self._group(group), self._option(f"{name}_class")
            if not self._takes_class(group):
                self.store({name: builder.construct(cls, settings)})
            else:
                self.store({name: builder.build(settings) if _is_spec(settings) else Unknown(doubt_of(settings))})
        if _is_spec(optimizer := self._group("optimizer")) and isinstance(model := self["model"], Instance):
            make = _Builder(self.ev, self.given.site, "torch.optim").build(optimizer, is_called=False)
            made = self.ev.call(make, Call([self.ev.call_method(model, "parameters", Call())], site=self.given.site))
            self.ev.write(model, "configure_optimizers", Native(lambda call: made))
        self.store({"trainer": self._hook("instantiate_trainer")})

    def call_instantiate_trainer(self, call: Call) -> Value:
        package = self.base.rpartition(".cli.")[0].removesuffix(".utilities")
        cls = self._option("trainer_class", External(f"{package}.Trainer"))
        return self.ev.call(_Builder(self.ev, call.site, package).construct(cls, self._group("trainer"), False), call)


def _split(words: Items, has_subcommands: bool) -> tuple[str, list[tuple[Value, Value, bool]], str]:
    """The subcommand; each flag with its value, and whether it comes before the subcommand; and what is in doubt."""
    subcommand, flags, queue = "", [], list(words.items)
    doubt: str = command_line.NO_LAUNCH if words.sampled else ""
    while queue:
        word = queue.pop(0)
        if command_line.is_flag(word):
            value = command_line.split_assignment(word)[1]
            value = value or (queue.pop(0) if queue and not command_line.is_flag(queue[0]) else TRUE)
            flags.append((word, value, has_subcommands and not subcommand))
        elif has_subcommands and not subcommand and constant(word) in _SUBCOMMANDS:
            subcommand = constant(word)
        else:
            doubt = doubt_of(word, Unknown("the command has words that are not understood"))
    # A config, or a word that is not known, may name it.
    return subcommand or ("fit" if has_subcommands and (doubt or flags) else ""), flags, doubt


def _is_doubted(config: Config) -> bool:
    return config.open and doubt_of(config[OPEN]) != _DEFAULTED


class _Builder:
    """`package` holds the classes that a config may name without a path."""

    def __init__(self, ev: Evaluator, site: Site | None, package: str) -> None:
        self.ev, self.site, self.package = ev, site, package

    def build(self, spec: Value, is_called: bool = True) -> Value:
        assert isinstance(spec, Config)
        arguments = or_else(spec["init_args"], spec[OPEN] if _is_doubted(spec) else Config(self.ev))
        if isinstance(arguments, Config) and "dict_kwargs" in spec.slots:
            nodes.merge(arguments, spec["dict_kwargs"])
        return self.construct(self.ev.for_each(spec.lookup("class_path"), self._class), arguments, is_called)

    def _class(self, path: Value) -> Value:
        name = constant(path)
        if not isinstance(name, str) or "." in name:
            return targets.locate(self.ev, path, self.site)
        own = {id(cls): cls for cls in self.ev.importer.definitions_of(name) if isinstance(cls, Class)}
        is_known = not own and self.ev.knows(f"{self.package}.{name}")
        return own.popitem()[1] if len(own) == 1 else External(f"{self.package}.{name}") if is_known else UNKNOWN

    def construct(self, cls: Value, settings: Value, is_called: bool = True) -> Value:
        if isinstance(cls, Either):
            return self.ev.for_each(cls, lambda one: self.construct(one, settings, is_called))
        init = cls.member("__init__") if isinstance(cls, Class) else cls
        spec = init.node.args if isinstance(init, Function) and init.nodes() else None
        types = {one.arg: one.annotation for one in (*spec.args, *spec.kwonlyargs)} if spec else {}
        call = Call(site=self.site, more_keywords=True, configured=True)
        known = () if spec and spec.kwarg else types if spec else _DECIDING
        flags = set()
        if isinstance(settings, Config) and not (self.ev.cautious and settings.has_gaps):
            call.more_keywords, call.written = _is_doubted(settings), not settings.has_gaps
            linked = [constant(one) for one in self.ev.elements(or_else(settings[_LINKED], Items())).items]
            for key, value in settings.entries():
                name, span = str(key), settings.key_span(key)
                if name not in types and name in linked:
                    call.keywords[name] = perhaps(value, "a link is passed over if the class does not take it")
                    continue
                if not span or not span.path.endswith(_FILES):  # A flag may be cut short.
                    flags.add(name := min((one for one in known if one.startswith(name)), key=len, default=name))
                call.keywords[name] = self.ev.for_each(value, partial(self._argument, types.get(name)))
                call.keyword_spans.update({name: settings.key_spans[key]} if key in settings.key_spans else {})
        parameters = list(init.parameters().items()) if isinstance(init, Function) else []
        for name, default in parameters[1:] if isinstance(cls, Class) else parameters:
            annotation = types.get(name)
            if not default and (not annotation or "None" in nodes.names_of_types(annotation)):
                call.keywords.setdefault(name, UNKNOWN)  # The parser does not require it.
        self.ev.site = self.site
        if call.written and not call.more_keywords:
            self.ev.interfaces.configures(cls, call, flags)
        return self.ev.call(cls, call) if is_called else Partial(cls, call)

    def _argument(self, annotation: ast.expr | None, value: Value) -> Value:
        """The parser converts a value to the parameter's type."""
        names = nodes.names_of_types(annotation) if annotation else {"Any"}
        if _is_spec(value) and not names <= {"dict", "str", "None"} | ({"Any"} if "dict" in names else set()):
            return self.build(value, is_called=not any("Callable" in name for name in names))
        if isinstance(value, ConfigList) and any(map(_is_spec, value.contents.items)):
            return List(replace(value.contents, items=tuple(map(partial(self._argument, None), value.contents.items))))
        return _plain(self.ev, nodes.as_type(value, names))


def _plain(ev: Evaluator, value: Value, interpolates: bool = False) -> Value:
    def entry(container: nodes.Container, key: object, raw: Value) -> Value:
        if isinstance(raw, nodes.Deferred):
            raw = or_else(nodes.select(container, str(key)), UNKNOWN) if interpolates else Unknown(raw.why)
        return _plain(ev, raw, interpolates)

    ev.steps_left -= 1
    made = omegaconf.converted(value, entry) if ev.steps_left > 0 else UNKNOWN
    if isinstance(value, Config) and isinstance(made, Dict) and not _is_doubted(value):
        made.slots.pop(OPEN, None)
    return made
