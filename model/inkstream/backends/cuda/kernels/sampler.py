"""Carries out a `Draw` on the device, without sorting.

`survey` spreads a row over many programs, and notes the peak of each group of 32 tokens. The k
largest values are all in the groups with the k largest peaks, so `pick` shortlists those groups
and seldom reads the others. Top-p needs no threshold: the winner of the noisy race is checked
against it, and if it fails, the race is run again among the likelier tokens.

With no top-k, `survey` runs the race in each slice, and `pick` joins the results. If a filter may
yet drop the winner, only the groups that reach its score are shortlisted.
"""

import triton.language as tl

from inkstream.backends import packed_draws
from inkstream.backends.cuda.kernels.common import INFINITY, await_turn, jit
from inkstream.backends.cuda.kernels.rows import RESULT_WORDS
from inkstream.sampling import draw, noise

GROUP = tl.constexpr(32)  # one word of a mask
DRAW_WORDS = tl.constexpr(len(packed_draws.DRAW_FIELDS))
TRIALS = tl.constexpr(16)
RACE_WORDS = tl.constexpr(4)  # a slice's best score, its winner and that one's lead, and its mass
NO_TOKEN = tl.constexpr(draw.NO_TOKEN)
PAST_ANY_TOKEN = tl.constexpr(2**31 - 1)
SCRAMBLE_FIRST = tl.constexpr(noise.SCRAMBLE_FIRST)
SCRAMBLE_SECOND = tl.constexpr(noise.SCRAMBLE_SECOND)
UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)

_WORD = {name: tl.constexpr(index) for index, name in enumerate(packed_draws.DRAW_FIELDS)}
VOCABULARY, LOGPROBS, FORCED = _WORD["vocabulary"], _WORD["logprobs"], _WORD["forced"]
ADJUSTMENTS, ADJUSTMENT_COUNT, MASK = _WORD["adjustments"], _WORD["adjustment_count"], _WORD["mask"]
TEMPERATURE, KEY_HIGH, KEY_LOW = _WORD["temperature"], _WORD["key_high"], _WORD["key_low"]
TOP_K, TOP_P, LOG_MIN_P = _WORD["top_k"], _WORD["top_p"], _WORD["log_min_p"]


@jit
def survey(
    all_scores: tl.tensor,
    all_peaks: tl.tensor,
    all_log_sums: tl.tensor,
    all_races: tl.tensor,
    all_logits: tl.tensor,
    count: tl.tensor,
    draws: tl.tensor,
    extras_address: tl.tensor,
    width: tl.constexpr,
    slices: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """For one slice of a row: its scores, which are the logits once adjusted and masked, the peaks
    of both, and the log of its summed exponentials, which is NaN unless all logits are finite."""
    await_turn(chained)
    row, own_slice = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(count):
        return
    record = draws + row * DRAW_WORDS
    logits, scores = all_logits + row * slices * tile, all_scores + row * slices * tile
    peaks = all_peaks + row * 2 * (slices * tile // GROUP)
    groups = own_slice * (tile // GROUP) + tl.arange(0, tile // GROUP)
    members = tl.arange(0, GROUP)[None, :]
    ids = groups[:, None] * GROUP + members

    values = tl.load(logits + ids, ids < width, -INFINITY)
    peak = tl.max(values)
    finite = (tl.abs(values) < INFINITY) | (ids >= width)
    total = tl.sum(tl.where(finite, tl.exp(values - peak), float("nan")))
    tl.store(all_log_sums + row * slices + own_slice, peak + tl.log(total))

    vocabulary = tl.load(record + VOCABULARY)
    values = tl.where(ids < vocabulary, values, -INFINITY)
    tl.store(peaks + groups, tl.max(values, 1))

    extras = tl.load(extras_address).to(tl.pointer_type(tl.int32))
    adjustment_count, mask = tl.load(record + ADJUSTMENT_COUNT), tl.load(record + MASK)
    if adjustment_count > 0:
        tl.store(scores + ids, values)
        tl.debug_barrier()
        table = extras + tl.load(record + ADJUSTMENTS)
        _adjust(scores, logits, table, adjustment_count, own_slice, tile)
        tl.debug_barrier()
        values = tl.load(scores + ids)
    if mask >= 0:
        words = tl.load(extras + mask + groups, groups * GROUP < vocabulary, 0)
        values = tl.where((words[:, None] >> members) & 1 == 1, values, -INFINITY)
    if _has_scores(record):
        tl.store(scores + ids, values)
    tl.store(peaks + slices * tile // GROUP + groups, tl.max(values, 1))

    temperature = tl.load(record + TEMPERATURE).to(tl.float32, bitcast=True)
    if (temperature > 0) & (tl.load(record + TOP_K) == 0):
        race, best = all_races + (row * slices + own_slice) * RACE_WORDS, tl.max(values)
        scaled = _below(values, best, temperature)
        lead, winner = _winner(scaled + _noise(record, ids), ids)
        tl.store(race, best)
        tl.store(race + 1, winner.to(tl.float32, bitcast=True))
        tl.store(race + 2, lead)
        tl.store(race + 3, tl.sum(tl.exp(scaled)))


@jit
def pick(
    results: tl.tensor,
    all_shortlists: tl.tensor,
    all_scores: tl.tensor,
    all_peaks: tl.tensor,
    all_log_sums: tl.tensor,
    all_races: tl.tensor,
    all_logits: tl.tensor,
    count: tl.tensor,
    draws: tl.tensor,
    slices: tl.constexpr,
    slice_tile: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    await_turn(chained)
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    groups: tl.constexpr = slices * tile // GROUP
    record, result = draws + row * DRAW_WORDS, results + row * RESULT_WORDS
    logits = all_logits + row * slices * tile
    scores = logits
    if _has_scores(record):
        scores = all_scores + row * slices * tile
    peaks, shortlist = all_peaks + row * 2 * groups, all_shortlists + row * 2 * groups

    each = tl.arange(0, slice_tile)
    log_sums = tl.load(all_log_sums + row * slices + each, each < slices, -INFINITY)
    largest = tl.max(log_sums)
    total = tl.sum(tl.exp(log_sums - largest))
    token = tl.full((), NO_TOKEN, tl.int32)
    if total > 0:  # and so not NaN
        token = tl.load(record + FORCED)
        if token < 0:
            races = all_races + (row * slices + tl.minimum(each, slices - 1)) * RACE_WORDS
            token = _choose(
                record,
                scores,
                peaks + groups,
                shortlist + groups,
                races,
                each < slices,
                groups,
                tile,
            )
    tl.store(result, token)

    wanted, vocabulary = tl.load(record + LOGPROBS), tl.load(record + VOCABULARY)
    if (wanted >= 0) & (token >= 0):
        logprobs, log_total = result.to(tl.pointer_type(tl.float32)) + 1, tl.log(total)
        tl.store(logprobs, tl.load(logits + token) - largest - log_total)
        floor, _ = _kth_peak(peaks, tl.maximum(wanted, 1), groups, tile)
        length = _shortlist(shortlist, peaks, floor, groups, tile)
        value, other = tl.full((), INFINITY, tl.float32), token
        for rank in range(1, wanted + 1):
            value, other = _next_best(logits, shortlist, length, vocabulary, value, other, tile)
            tl.store(result + 2 * rank, other)
            tl.store(logprobs + 2 * rank, value - largest - log_total)


@jit
def _has_scores(record: tl.tensor) -> tl.tensor:
    """If not, the logits serve as the scores."""
    return (tl.load(record + ADJUSTMENT_COUNT) > 0) | (tl.load(record + MASK) >= 0)


@jit
def _adjust(
    scores: tl.tensor,
    logits: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    own_slice: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Apply those entries of a table of `ADJUSTMENT` that fall in one slice."""
    for start in range(0, length, tile // 4):
        indices = start + tl.arange(0, tile // 4)
        entries = table + 3 * indices
        tokens = tl.load(entries, indices < length, 0)
        own = (indices < length) & (tokens // tile == own_slice)
        old = tl.load(logits + tokens, own, 0.0)
        penalty = tl.load(entries + 1, own, 0).to(tl.float32, bitcast=True)
        shift = tl.load(entries + 2, own, 0).to(tl.float32, bitcast=True)
        new = tl.where(old > 0, tl.div_rn(old, penalty), old * penalty) + shift
        tl.store(scores + tokens, new, own)


@jit
def _choose(
    record: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    shortlist: tl.tensor,
    races: tl.tensor,
    real_races: tl.tensor,
    groups: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    floats = record.to(tl.pointer_type(tl.float32))
    temperature, top_p = tl.load(floats + TEMPERATURE), tl.load(floats + TOP_P)
    vocabulary = tl.load(record + VOCABULARY)
    top_k = tl.where(temperature == 0, 1, tl.load(record + TOP_K))
    if top_k == 0:
        token, best, mass = _join_races(races, real_races, temperature)
        floor = tl.load(scores + token, token < vocabulary, INFINITY)
        if (top_p < 1) | (_below(floor, best, temperature) < tl.load(floats + LOG_MIN_P)):
            length = _shortlist(shortlist, peaks, floor, groups, tile)
            token = _sample(scores, shortlist, length, record, floor, best, mass, tile)
    else:
        floor, best = _kth_peak(peaks, top_k, groups, tile)
        length = _shortlist(shortlist, peaks, floor, groups, tile)
        if temperature == 0:
            _, token = _next_best(scores, shortlist, length, vocabulary, best, -1, tile)
        else:
            floor = _kth_largest(scores, shortlist, length, vocabulary, top_k, floor, best, tile)
            mass = tl.full((), INFINITY, tl.float32)
            if top_p < 1:
                mass = _mass(scores, shortlist, length, record, floor, -INFINITY, best, tile)
            token = _sample(scores, shortlist, length, record, floor, best, mass, tile)
    return tl.where(token < vocabulary, token, NO_TOKEN)


@jit
def _join_races(
    races: tl.tensor, real: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From those of a row's slices: its winner, its best score, and its `_mass`."""
    bests = tl.load(races, real, -INFINITY)
    best = tl.max(bests)
    handicaps = _below(bests, best, temperature)
    winners = tl.load(races + 1).to(tl.int32, bitcast=True)
    _, token = _winner(tl.load(races + 2) + handicaps, winners)
    return token, best, tl.sum(tl.load(races + 3) * tl.exp(handicaps))


@jit
def _sample(
    scores: tl.tensor,
    shortlist: tl.tensor,
    length: tl.tensor,
    record: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    mass: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """Race the scores from `floor` on, until the winner is within the top-p of `mass`."""
    top_p = tl.load(record + TOP_P).to(tl.float32, bitcast=True)
    vocabulary = tl.load(record + VOCABULARY)
    token, beaten = tl.full((), NO_TOKEN, tl.int32), tl.full((), -INFINITY, tl.float32)
    while beaten < best:
        token = _race(scores, shortlist, length, record, floor, beaten, best, tile)
        beaten = tl.load(scores + token, (top_p < 1) & (token < vocabulary), INFINITY)
        if beaten < best:
            likelier = _mass(scores, shortlist, length, record, floor, beaten, best, tile)
            beaten = tl.where(likelier < top_p * mass, best, beaten)
    return token


@jit
def _kth_peak(
    peaks: tl.tensor, k: tl.tensor, groups: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A floor under a row's `k` largest values, and the largest."""
    best = tl.full((), -INFINITY, tl.float32)
    for start in range(0, groups, tile):
        _, found = _read(peaks, None, start, groups, groups, tile)
        best = tl.maximum(best, tl.max(found))
    floor = best
    if k > 1:
        lowest = tl.full((), -INFINITY, tl.float32)
        floor = _kth_largest(peaks, None, groups, groups, k, lowest, best, tile)
    return floor, best


@jit
def _shortlist(
    shortlist: tl.tensor,
    peaks: tl.tensor,
    floor: tl.tensor,
    groups: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """List the groups that reach `floor`. Returns how many tokens they have."""
    listed = tl.full((), 0, tl.int32)
    for start in range(0, groups, tile):
        indices, values = _read(peaks, None, start, groups, groups, tile)
        kept = (values >= floor) & (values > -INFINITY)
        tl.store(shortlist + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, indices, kept)
        listed += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return listed * GROUP


@jit
def _read(
    row: tl.tensor,
    shortlist: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    vocabulary: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next ids of the shortlisted groups, or of the whole row, and their values or -inf."""
    ids = start + tl.arange(0, tile)
    inside = ids < length
    if shortlist is not None:
        ids = tl.load(shortlist + ids // GROUP, inside, 0) * GROUP + ids % GROUP
    return ids, tl.load(row + ids, inside & (ids < vocabulary), -INFINITY)


@jit
def _kth_largest(
    row: tl.tensor,
    shortlist: tl.tensor,
    length: tl.tensor,
    vocabulary: tl.tensor,
    k: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """A threshold that just the `k` largest values and their ties reach, from `floor` to `best`.

    Each pass counts against 16 trials, so eight passes at most narrow 32 bits down to one value.
    """
    low = _in_order(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _in_order(best.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        stride = (high - low + TRIALS - 1) // TRIALS
        trials = tl.minimum(low + stride * tl.arange(1, TRIALS + 1), high)
        thresholds = _in_order(trials.to(tl.int32)).to(tl.float32, bitcast=True)
        counts = tl.full((TRIALS,), 0, tl.int32)
        for start in range(0, length, tile):
            _, values = _read(row, shortlist, start, length, vocabulary, tile)
            counts += tl.sum((values[None, :] >= thresholds[:, None]).to(tl.int32), 1)
        low = tl.max(tl.where(counts >= k, trials, low))
        high = tl.min(tl.where(counts <= k, trials - 1, high))  # a count of just k ends the search
    return _in_order(low.to(tl.int32)).to(tl.float32, bitcast=True)


@jit
def _in_order(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer that sorts as the float does, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@jit
def _next_best(
    row: tl.tensor,
    shortlist: tl.tensor,
    length: tl.tensor,
    vocabulary: tl.tensor,
    last_value: tl.tensor,
    last_id: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The value and id that follow the last ones, by falling value and then by rising id."""
    leads = tl.full((tile,), -INFINITY, tl.float32)
    leaders = tl.full((tile,), PAST_ANY_TOKEN, tl.int32)
    for start in range(0, length, tile):
        ids, values = _read(row, shortlist, start, length, vocabulary, tile)
        follows = (values < last_value) | ((values == last_value) & (ids > last_id))
        ahead = follows & (values > leads)
        leads, leaders = tl.where(ahead, values, leads), tl.where(ahead, ids, leaders)
    value, token = _winner(leads, leaders)
    return value, token


@jit
def _race(
    scores: tl.tensor,
    shortlist: tl.tensor,
    length: tl.tensor,
    record: tl.tensor,
    floor: tl.tensor,
    beaten: tl.tensor,
    best: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """The id with the largest noisy score, of those from `floor` on and above `beaten`."""
    log_min_p = tl.load(record + LOG_MIN_P).to(tl.float32, bitcast=True)
    leads = tl.full((tile,), -INFINITY, tl.float32)
    leaders = tl.full((tile,), PAST_ANY_TOKEN, tl.int32)
    for start in range(0, length, tile):
        ids, scaled = _scaled(scores, shortlist, start, length, record, floor, beaten, best, tile)
        noisy = scaled + _noise(record, ids)
        ahead = (scaled >= log_min_p) & (noisy > leads)
        leads, leaders = tl.where(ahead, noisy, leads), tl.where(ahead, ids, leaders)
    _, token = _winner(leads, leaders)
    return token


@jit
def _mass(
    scores: tl.tensor,
    shortlist: tl.tensor,
    length: tl.tensor,
    record: tl.tensor,
    floor: tl.tensor,
    beaten: tl.tensor,
    best: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """The probability of the scores from `floor` on and above `beaten`, with the best's as 1."""
    masses = tl.full((tile,), 0.0, tl.float32)
    for start in range(0, length, tile):
        _, scaled = _scaled(scores, shortlist, start, length, record, floor, beaten, best, tile)
        masses += tl.exp(scaled)
    return tl.sum(masses)


@jit
def _scaled(
    scores: tl.tensor,
    shortlist: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    record: tl.tensor,
    floor: tl.tensor,
    beaten: tl.tensor,
    best: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `_read`, at the draw's temperature: 0 for the best, and -inf for those out of the race."""
    temperature = tl.load(record + TEMPERATURE).to(tl.float32, bitcast=True)
    ids, values = _read(scores, shortlist, start, length, tl.load(record + VOCABULARY), tile)
    running = (values >= floor) & (values > beaten)
    return ids, tl.where(running, _below(values, best, temperature), -INFINITY)


@jit
def _below(values: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """How far `values` are below the best at a temperature. Never NaN, though both are infinite."""
    scaled = (values - best) / temperature
    return tl.where(scaled <= 0, scaled, -INFINITY)


@jit
def _noise(record: tl.tensor, ids: tl.tensor) -> tl.tensor:
    key_high = tl.load(record + KEY_HIGH).to(tl.uint32, bitcast=True)
    key_low = tl.load(record + KEY_LOW).to(tl.uint32, bitcast=True)
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ key_low) + key_high)
    uniform = ((bits >> (32 - UNIFORM_BITS)).to(tl.float32) + 0.5) * 0.5**UNIFORM_BITS
    return -tl.log(-tl.log(uniform))


@jit
def _winner(leads: tl.tensor, leaders: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    lead = tl.max(leads)
    return lead, tl.min(tl.where((leads == lead) & (leads > -INFINITY), leaders, PAST_ANY_TOKEN))


@jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * SCRAMBLE_FIRST
    bits = (bits ^ (bits >> 15)) * SCRAMBLE_SECOND
    return bits ^ (bits >> 16)
