"""One build, from what the folder already holds to the commit."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from maskloom.building.account import BuildAccount, by_reason
from maskloom.building.corpus_folder import commit, existing_manifest, holding, writing
from maskloom.building.end_markers import refuse_end_markers
from maskloom.building.fragments import BuildFolder, lend_tokenizer
from maskloom.building.input_plan import InputPlan
from maskloom.building.join import Join
from maskloom.building.kept_fields import check_columns, kinds_in
from maskloom.building.settings import BuildSettings
from maskloom.building.shard_writer import library_versions, make_manifest, tokenizer_files
from maskloom.building.tasks import TaskRunner
from maskloom.building.tokenizer_fit import misfit, survey
from maskloom.building.upgrade_build import RULES, EarlierRules, is_earlier, stored_settings, with_todays_tokenizer
from maskloom.corpus.manifest import WORK
from maskloom.corpus.stored import is_corpus, open_corpus, verify_corpus
from maskloom.errors import DataError, InputError, OptionError, log, warn
from maskloom.inputs.choosing import Rules
from maskloom.inputs.find_inputs import Sources, inputs_of
from maskloom.inputs.reading import Reading
from maskloom.progress import progress_bar
from maskloom.storage.files import checksum, remove, write_file
from maskloom.tokenizer import Tokenizer


class OtherCorpusError(DataError):
    """The folder holds a corpus that this build may not touch."""

    difference: str


@dataclass
class Builder:
    folder: Path
    sources: Sources
    options: BuildSettings
    reading: Reading
    tokenizer: Tokenizer | None
    """None if one is to be learned."""

    @cached_property
    def plan(self) -> InputPlan:
        """Made only when needed, since today's rules may refuse the inputs of a build that is finished."""
        return self._plan_by(Rules("train"))

    def _plan_by(self, rules: Rules) -> InputPlan:
        inputs = inputs_of(self.sources, self.reading, rules, lambda path: is_corpus(path) or self._is_output(path))
        return InputPlan(inputs, self.reading)

    def _is_output(self, path: str) -> bool:
        return Path(os.path.abspath(path)) == self.folder

    def build(self) -> None:
        if self._is_done():
            return
        _ = self.plan  # inputs are refused before the folder is made
        with holding(self.folder):
            if self._is_done():
                return
            tokenizer, work = self._set_up()
            try:
                with TaskRunner(self.plan, work, self.options.workers, self.options.executor) as runner:
                    self._tokenize(tokenizer, runner)
                    self._finish(tokenizer, runner)
            except BaseException:
                if not any(work.folder.glob("*.fragment")):
                    remove(work.folder)
                raise

    def build_part(self) -> bool:
        """Parts tokenize side by side, unlocked. The one that finds all fragments commits, and returns True."""
        if self._is_done():
            return True
        if not self.plan.stamp:
            raise OptionError("--part needs files that every part can read: not a pipe, a web page or texts in memory.")
        with holding(self.folder):
            if self._is_done():
                return True
            tokenizer, work = self._set_up()
        with TaskRunner(self.plan, work, self.options.workers, self.options.executor) as runner:
            try:
                self._tokenize(tokenizer, runner)
            except DataError:
                runner.close()
                # The others may have finished and cleared the fragments away, if this part was done twice.
                with holding(self.folder):
                    if self._is_done():
                        return True
                raise
            with holding(self.folder), runner:
                return self._is_done() or self._finish(tokenizer, runner)

    def _settings(self) -> dict[str, Any]:
        """What the corpus depends on, beside its inputs."""
        reading = self.reading.settings()
        skips = self.reading.on_error == "skip"  # otherwise a limit can only stop a build
        return {
            "tokenizer": self.tokenizer and self.tokenizer.digest,
            "train_tokenizer": self.options.train_tokenizer,
            "vocab_size": self.options.vocab_size,
            "split": self.options.split,
            "dedupe": self.options.dedupe,
            "shard_tokens": self.options.shard_tokens,
            **{name: value for name, value in reading.items() if skips or not name.startswith("max_")},
            "special_tokens": self.options.special_tokens or "text",
            "words": self.options.words,
        }

    def _is_done(self) -> bool:
        """Whether the folder holds this very build. Another corpus that may not be touched is an error."""
        manifest = existing_manifest(self.folder, self.options.overwrite)
        if manifest is None or not self.has_made(manifest, str(self.folder)):
            return False
        if (self.folder / WORK).exists():
            # Holding it finishes the tidying of a build that was killed just after it committed. Unfinished work stays.
            with suppress(OSError, DataError), holding(self.folder, wait=False):
                pass
        return True

    def has_made(self, manifest: dict[str, Any], where: str) -> bool:
        builds = [with_todays_tokenizer(build, self.tokenizer) for build in manifest["builds"]]
        settings, may_change = self._settings(), self.options.overwrite or self.options.append
        alike = [build for build in builds if _is_alike(build, settings) and (self.options.append or len(builds) == 1)]
        if any(self._had_these_inputs(build, may_change) for build in alike):
            if self.options.overwrite and not _is_sound(self.folder):
                return False
            log.info("%s already holds these inputs, built with these settings", where)
            return True
        if may_change:
            return False
        adding = "" if "://" in where else "add to it with --append, "
        difference = _difference(builds, settings)
        error = OtherCorpusError(
            f"{where}: already holds a corpus, {difference}. "
            f"Replace it with --overwrite, {adding}or choose another folder."
        )
        error.difference = difference
        raise error

    def _had_these_inputs(self, build: dict[str, Any], may_change: bool) -> bool:
        plan = self._earlier_plan if is_earlier(build) else self.plan
        if build["inputs"]["bytes"] != plan.size or (may_change and not plan.repeatable):
            return False
        return bool(build["inputs"]["digest"] == plan.digest)

    @cached_property
    def _earlier_plan(self) -> InputPlan:
        return self._plan_by(EarlierRules())

    def _set_up(self) -> tuple[Tokenizer, BuildFolder]:
        tokenizer = self.tokenizer
        if tokenizer is None:
            from maskloom.building.tokenizer_sample import trained_tokenizer

            assert self.options.train_tokenizer and self.options.vocab_size
            tokenizer = trained_tokenizer(
                self.plan, self.options.train_tokenizer, self.options.vocab_size, self.folder / WORK
            )
        manifest = existing_manifest(self.folder, False) if self.options.append else None
        if manifest:
            check_fit(self.folder, manifest, tokenizer.digest, self._settings())
            check_columns(self.folder, manifest, dict.fromkeys(self.reading.keep))
        split, special_tokens, words = self.options.split, self.options.special_tokens or "text", self.options.words
        # A fragment with no bad records is the same under "fail" and "skip".
        key = replace(self.reading, on_error="fail"), split, special_tokens, words, tokenizer.digest, library_versions()
        path = self.folder / WORK / checksum(ascii(key).encode())
        if any(other != path and other.is_dir() for other in path.parent.iterdir()):
            log.info("an unfinished build with other settings is in %s; its work can't be used", self.folder)
        with writing(path):
            path.mkdir(exist_ok=True)
            if not (path / "tokenizer.json").exists():
                write_file(path / "tokenizer.json", tokenizer.json.encode())
        return tokenizer, BuildFolder(path, self.reading, split, tokenizer.describe(), special_tokens, words)

    def _tokenize(self, tokenizer: Tokenizer, runner: TaskRunner) -> None:
        lend_tokenizer(tokenizer)
        try:
            survey(self.plan, runner.work.fit)
            with progress_bar("tokenizing", unit="bytes", say=log.info, enabled=self.options.progress) as progress:
                runner.tokenize(self.options.part or (0, 1), progress)
        finally:
            lend_tokenizer(None)

    def _finish(self, tokenizer: Tokenizer, runner: TaskRunner) -> bool:
        names = runner.fragments()
        if names is None:
            if self.options.part:
                return False
            raise DataError(f"{self.folder}: some of the workers' files are not there. All must share the file system.")
        inputs = {"digest": self.plan.remember(names), "bytes": self.plan.size}
        record: dict[str, Any] = {"inputs": inputs, "settings": self._settings(), "versions": library_versions()}
        record["rules"] = RULES
        base: dict[str, Any] = {"shards": [], "builds": [], "files": {}}
        if self.options.append:
            base = existing_manifest(self.folder, False) or base
        if any(build["inputs"] == inputs and _is_alike(build, record["settings"]) for build in base["builds"]):
            log.info("%s already holds these inputs, built with these settings", self.folder)
            remove(runner.work.folder)
            return True

        join = Join(runner.work, names, open_corpus(self.folder).shards if base["shards"] else [], self.options.dedupe)
        if self.options.special_tokens != "text":
            refuse_end_markers(join.account.end_markers, join.account.read, tokenizer)
        kinds = dict.fromkeys(self.reading.keep) | kinds_in(base)
        if error := misfit([summary.fit for summary in join.summaries]):
            remove(runner.work.folder)
            raise error
        with writing(self.folder):
            shards = [*base["shards"], *join.write(self.folder, self.options.shard_tokens, kinds, runner)]
        if not shards:
            remove(runner.work.folder)
            first = msgspec.json.decode(join.skipped.partition(b"\n")[0] or b"{}").get("message")
            advice = f"The first bad record: {first}" if first else "Check the input and --text-field."
            raise InputError(f"there is nothing to store: {join.account.balance()}. {advice}")
        files = {} if base["shards"] else tokenizer_files(tokenizer)
        skipped_list = f"skipped-{checksum(join.skipped)[:12]}.jsonl"
        if join.skipped:
            files[skipped_list] = bytes(join.skipped)
        left_out = (file for each in self.plan.inputs for file in each.left_out if not self._is_output(file[0]))
        join.account.add(BuildAccount(left_out=by_reason(left_out)))
        record |= {"account": msgspec.to_builtins(join.account), "skipped_list": skipped_list if join.skipped else None}
        checksums = base["files"] | {name: checksum(data) for name, data in files.items()}
        manifest = make_manifest(tokenizer, shards, checksums, [*base["builds"], record])
        if "scanned" in base:  # its columns are stale now, and the next scan keeps these settings
            manifest["scanned"] = base["scanned"]
        commit(self.folder, manifest, files, lambda: runner.discard(names))
        join.account.warn_of_faults(str(self.folder / skipped_list))
        for field in (field for field, kind in kinds_in({"shards": shards}).items() if kind is None):
            warn(f"no record has a value for {field!r}, so that column is empty. Check its spelling in --keep.")
        return True


def check_fit(folder: Path, manifest: dict[str, Any], tokenizer_digest: str, settings: dict[str, Any]) -> None:
    """Documents can share a corpus only if their ids, their sentences and their words mean the same."""
    if manifest["tokenizer"]["digest"] != tokenizer_digest:
        raise OptionError(f"{folder}: was built with another tokenizer, or other roles. Build all with the same one.")
    for name in ("split", "words"):
        wanted = settings.get(name)
        if other := {stored_settings(build)[name] for build in manifest["builds"]} - {wanted}:
            raise OptionError(
                f"{folder}: was built with {name}={other.pop()!r}, not {wanted!r}. Build all with the same one."
            )


def _is_alike(build: dict[str, Any], settings: dict[str, Any]) -> bool:
    return settings.items() <= stored_settings(build).items()


def _is_sound(folder: Path) -> bool:
    try:
        verify_corpus(folder)
    except DataError:
        return False
    return True


def _difference(builds: list[dict[str, Any]], settings: dict[str, Any]) -> str:
    if len(builds) != 1:
        return "which one build did not make"
    stored = stored_settings(builds[0])
    changes = [
        "another tokenizer" if name == "tokenizer" else f"{name}={stored[name]!r}, not {value!r}"
        for name, value in settings.items()
        if stored.get(name, value) != value
    ]
    return (
        f"built with {'; '.join(changes)}" if changes else "built from other inputs, or from these before they changed"
    )
