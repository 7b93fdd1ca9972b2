"""vLLM's CPU worker, with its compiled index bookkeeping redone in Python. It samples greedily and has no drafts."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


def replaces(function):
    setattr(_cpu_ops, function.__name__, function)


def parts(slots, offsets):
    """Each request's slot, and its part of the step's tokens."""
    bounds = offsets.tolist()
    return [(slot, bounds[row], bounds[row + 1]) for row, slot in enumerate(slots.tolist())]


@replaces
def gather_block_table_cpu(table, output, slots, block_counts, padded_rows):
    output[: len(slots)] = table[slots] * (torch.arange(table.shape[1]) < block_counts[slots, None])


@replaces
def compute_slot_mapping_cpu(table, mapping, slots, offsets, positions, block_size, enabled, padding):
    mapping.fill_(padding)
    for slot, first, last in parts(slots, offsets) if enabled else ():
        mapping[first:last] = table[slot, positions[first:last] // block_size] * block_size
        mapping[first:last] += positions[first:last] % block_size


@replaces
def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, offsets, all_tokens, prompt_lengths, computed):
    for slot, first, last in parts(slots, offsets):
        if (done := int(computed[slot])) < prompt_lengths[slot]:
            end = done + last - first
            input_ids[first:last] = all_tokens[slot, done:end]
            next_tokens[0, slot] = all_tokens[slot, end] if end < prompt_lengths[slot] else 0


@replaces
def prepare_pos_seq_lens_cpu(slots, offsets, computed, positions, lengths):
    lengths.zero_()
    lengths[: len(slots)] = computed[slots] + offsets.diff()
    for slot, first, last in parts(slots, offsets):
        positions[first:last] = computed[slot] + torch.arange(last - first)


@replaces
def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, offsets, lengths, prompt_lengths, *_):
    last_tokens, decoding = offsets[1:].long() - 1, lengths > prompt_lengths[slots]
    input_ids[last_tokens[decoding]] = last_sampled[slots[decoding], 0].int()
    return last_tokens


@replaces
def post_update_cpu(slots, computed, last_sampled, counts, sampled, sampled_counts, _, offsets, all_tokens, totals):
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0 and sampled_counts[row]:
            last_sampled[slot] = all_tokens[slot, totals[slot]] = int(sampled[row, 0])
            totals[slot] += 1
            if counts is not None:
                counts[slot, sampled[row, 0]] += 1
        if slot >= 0 and offsets is not None:
            computed[slot] += offsets[row + 1] - offsets[row]


@replaces
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None


class StandInWorker(CPUWorker):
    pass
