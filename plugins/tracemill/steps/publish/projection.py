"""What a trial says about the full run."""

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import Projection, SourceProjection, Validation
from tracemill.dataset.versions.manifest import Manifest


def project(run: RunFolder, validation: Validation, manifest: Manifest) -> Projection:
    sources = {}
    for name, counts in run.plan().sources.items():
        seen, prompts = validation.sources[name], counts.selected + counts.filtered_by.get("trial", 0)
        scale = prompts / max(1, counts.selected - seen.pending)
        truncated = seen.truncated / max(1, seen.rows)
        sources[name] = SourceProjection(prompts, round(seen.generated_tokens * scale), truncated)
    tokens = sum(source.tokens for source in sources.values())
    prompts = sum(source.prompts for source in sources.values())
    truncated = sum(source.truncated * source.prompts for source in sources.values()) / prompts

    # A journal file may hold other runs' records too, so the trial's own shards stand in for its size.
    shards = sum(file.bytes for file in manifest.files if file.rows and not file.path.startswith("rejected/"))
    exports = sum(file.bytes for file in manifest.files if file.path.endswith(".jsonl"))
    size = round((2 * shards + exports) * tokens / max(1, validation.total.generated_tokens))

    hours = None
    if progress := [chunk for chunk in all_progress(run) if chunk.tokens]:
        made = sum(chunk.tokens for chunk in progress)
        # A trial is mostly ramp-up and tail, so its own pace is the slow end. The fast end has every slot
        # busy at the speed of one of its requests.
        slow = made / (max(chunk.updated for chunk in progress) - min(chunk.began for chunk in progress))
        fast = max(chunk.slots for chunk in progress) * made / sum(chunk.request_seconds for chunk in progress)
        hours = (tokens / max(fast, slow) / 3600, tokens / slow / 3600)
    return Projection(prompts, tokens, truncated, size, hours, sources)
