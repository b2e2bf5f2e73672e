// The main loops of attention. Follows attention_tiles.h.
//
// A block of queries meets its keys a tile at a time. Generated stages turn a tile of dot products into scores, or
// into their gradients; nothing here depends on them or on a size, so it is compiled once for all layers.
// Every sum is added up in an order that the sizes decide, whichever thread does it.

extern "C" int sched_yield();

namespace tf::attention {

enum Operand { Q, K, V, OUT, DQ, DK, DV, PEAK, SCALE, COTANGENT, MASK, OPERANDS };

// A stage turns dot products into scores. In backward it turns them into weights, and in a second plane the
// gradients of the weights into those of the dot products.
struct Tile : Block {
  const f32* rows;  // in backward, for each: the peak, the scale, and the weighted mean of the weights' gradients
  f32 floor;
};

typedef int (*Stage)(const u64* slots, const Tile& tile);

// A unit is a head of keys and values, and its members are the heads of queries that share it. An entry is one member.
struct Problem {
  const u64* slots;
  i64 threads, units, members, queries, keys, depth, width;
  i64 chain;   // if not 0, so many units in a row add to the same gradients, and belong to one thread
  i64 masks;   // how many entries `survey` tells apart
  f32 bound;   // on the dot products, which `survey` takes for granted
  bool safe;   // a row without keys gives zeros
  // It stands for torch's kernel: PEAK is the logarithm of a row's sum, and there is no SCALE. Where that kernel puts
  // NaNs depends on its blocks, so numbers that are not tame give a fault, on which the launch calls it.
  bool flash;
  void (*locate)(const u64* slots, i64 entry, i64* offsets);
  Stage score;
  Stage factor;  // multiplies the weights, in forward; may be null
  Stage survey;  // raises data[j - left] to a ceiling on the scores of key j; null if no key can be ruled out
  Matrix at[MASK];
};

// Stores `rows` rows from `first` on as the queries from `top` on. Returns the fault flag.
TF_ONCE int finish(const Problem& p, const i64* offsets, const Rows& state, i64 first, i64 top, i64 rows) {
  const i64 width = padded(p.width);
  for (i64 i = first; i < first + rows; ++i) {
    const f32 total = across<Sum>(vector(state.totals + i * LANES)), scale = p.safe && total == 0 ? 0 : 1 / total;
    for (i64 d = 0; d < width; d += LANES) vector(state.sums + i * width + d) *= scale;
    f32 peak = state.peaks[i] == -inf<f32>() ? 0 : state.peaks[i];
    if (p.flash && p.at[PEAK].data && total != 0) peak += __builtin_logf(total);
    if (p.at[PEAK].data) ((f32*)p.at[PEAK].data)[offsets[PEAK] + (top + i - first) * p.at[PEAK].row] = peak;
    if (p.at[SCALE].data) ((f32*)p.at[SCALE].data)[offsets[SCALE] + (top + i - first) * p.at[SCALE].row] = scale;
  }
  write(p.at[OUT], offsets[OUT] + top * p.at[OUT].row, state.sums + first * width, rows, p.width);
  return p.flash && !(magnitude(state.sums + first * width, rows * width) < TAME);
}

// Sharing out the work

// Hands out consecutive pieces of one allocation. Without an allocation it only counts.
struct Arena {
  f32* data;
  i64 used;
  f32* take(i64 n) { return used += (n + 15) / 16 * 16, data ? data + used - (n + 15) / 16 * 16 : nullptr; }
};

// What the threads share. The first `whole` tasks are runs of units; each later one is a single item of a unit, so
// that no thread idles when the units do not divide evenly.
struct Job {
  const Problem& p;
  i64 height, blocks, items;  // queries of a block, blocks of a member, and items of a unit
  i64 whole, tasks, next, surveyed;
  f32* ceilings;  // for each mask, block and panel of keys
  f32* split;     // the gradients of the keys and values of each unit that is split
  i64* progress;  // for each item of those units, the keys that it and all before it are done with
  int fault;
};

// A thread's memory, and what it holds of the unit that it last worked on.
struct Worker {
  i64 unit;
  f32 key_size, value_size;
  f32 *keys, *turned_keys, *values, *spare, *queries, *cotangents, *scores, *gradients;
  Rows state;
  int fault;
};

typedef void (*Furnish)(const Problem&, Worker&, Arena&);
typedef void (*Item)(Job&, Worker&, i64 unit, i64 item, bool is_split);

TF_FN i64 claim(i64& counter) { return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }

TF_ONCE int survey(Job& job, i64 at) {
  const Problem& p = job.p;
  const i64 top = at % job.blocks * job.height, bottom = least(top + job.height, p.queries);
  f32* ceilings = job.ceilings + at * ceil_div(p.keys, WIDTH);
  alignas(64) f32 highest[4 * SPAN];
  int fault = 0;
  for (i64 left = 0; left < p.keys; left += 4 * SPAN) {
    const i64 count = least(4 * SPAN, p.keys - left);
    for (i64 j = 0; j < padded(count); j += LANES) vector(highest + j) = splat(-inf<f32>());
    fault |= p.survey(p.slots, {{at / job.blocks, top, bottom, left, left + count, highest}});
    for (i64 j = 0; j < count; j += WIDTH) {
      Vec most = vector(highest + j);
      for (int v = LANES; v < WIDTH; v += LANES) most = larger(most, vector(highest + j + v));
      *ceilings++ = across<Larger>(most);
    }
  }
  return fault;
}

// Moves `tile` on to the next run of keys before `end` whose ceilings lie from `low` to `high`; null means any keys.
TF_ONCE bool advance(Tile& tile, const f32* ceilings, i64 end, f32 low, f32 high) {
  auto is_wanted = [&](i64 j) { return !ceilings || (low <= ceilings[j / WIDTH] && ceilings[j / WIDTH] <= high); };
  for (tile.left = tile.right; tile.left < end && !is_wanted(tile.left);) tile.left += WIDTH;
  i64 length = 0;
  while (length < 2 * SPAN && tile.left + length < end && is_wanted(tile.left + length)) length += WIDTH;
  tile.right = least(end, tile.left + (length > SPAN ? padded(length / 2) : length));  // two even tiles, not a stub
  return tile.left < end;
}

TF_ONCE int run(const Problem& p, Furnish furnish, Item work, bool is_few, bool is_backward) {
  const i64 even = ceil_div(p.queries, larger<i64>((p.queries + HEIGHT / 3) / (HEIGHT * 2 / 3), 1));
  const i64 height = round_up(even, ROWS), blocks = is_few ? 0 : ceil_div(p.queries, height);
  const i64 items = is_few ? least(p.members, p.threads) : p.members * blocks;
  const i64 chain = p.chain ? p.chain : larger<i64>(p.units / (8 * p.threads), 1), runs = ceil_div(p.units, chain);
  const i64 threads = least(p.threads, p.chain ? runs : runs * items);
  const i64 odd = p.chain || runs >= 8 * threads ? 0 : runs % threads;
  const i64 surveys = p.survey ? p.masks * blocks : 0;
  Job job = {p, height, blocks, items, runs - odd, runs - odd + odd * items};
  Worker measured;
  Arena each = {};
  furnish(p, measured, each);
  const i64 gradients = is_backward ? p.keys * (padded(p.depth) + padded(p.width)) : 0;
  const i64 sizes[] = {surveys * ceil_div(p.keys, WIDTH), odd * gradients, 2 * odd * items, threads * each.used};
  void* memory = __builtin_malloc((sizes[0] + sizes[1] + sizes[2] + sizes[3] + 4 * 16) * sizeof(f32));
  if (!memory) return 1;
  Arena shared = {(f32*)((u64(memory) + 63) & ~u64(63))};
  job.ceilings = shared.take(sizes[0]), job.split = shared.take(sizes[1]), job.progress = (i64*)shared.take(sizes[2]);
  clear((f32*)job.progress, sizes[2]);
  for (int phase = !surveys; phase < 2; ++phase) {
    const i64 team = phase ? threads : least(threads, surveys);
#pragma omp parallel for num_threads(team) if (team > 1)
    for (i64 thread = 0; thread < team; ++thread) {
      Worker worker = {-1};
      Arena own = {shared.data + shared.used + thread * each.used};
      furnish(p, worker, own);
      for (i64 at; !phase && (at = claim(job.surveyed)) < surveys;) worker.fault |= survey(job, at);
      for (i64 task; phase && (task = claim(job.next)) < job.tasks;) {
        const bool is_split = task >= job.whole;
        const i64 first = is_split ? job.whole * (items - 1) + task : task * chain * items;
        const i64 end = least(first + (is_split ? 1 : chain * items), p.units * items);
        for (i64 at = first; at < end; ++at) work(job, worker, at / items, at % items, is_split);
      }
      if (worker.fault) __atomic_store_n(&job.fault, 1, __ATOMIC_RELAXED);
    }
  }
  __builtin_free(memory);
  return job.fault;
}

// The tile for an item, before its first keys, and where that item's operands begin.
TF_FN Tile open(const Job& job, const Worker& w, i64 unit, i64 item, i64* offsets) {
  const Problem& p = job.p;
  const i64 entry = unit * p.members + item / job.blocks, top = item % job.blocks * job.height;
  p.locate(p.slots, entry, offsets);
  return {{entry, top, least(top + job.height, p.queries), 0, 0, w.scores, PITCH, HEIGHT * PITCH}};
}

// Masked keys count in eager too, since 0 times infinity is NaN. So keys are skipped only among tame numbers.
// This gives a bound on the dot products, or infinity if the values are not tame.
TF_FN f32 largest_dot(const Problem& p, const Worker& w, i64 rows) {
  return w.value_size < TAME ? magnitude(w.queries, rows * padded(p.depth)) * w.key_size * p.depth : inf<f32>();
}

TF_FN const f32* ceilings_of(const Job& job, const Tile& tile, const i64* offsets, f32 largest) {
  const i64 block = offsets[MASK] * job.blocks + tile.top / job.height;
  return job.p.survey && largest < job.p.bound ? job.ceilings + block * ceil_div(job.p.keys, WIDTH) : nullptr;
}

// A score below this has no weight in a row with at least this peak.
TF_FN f32 cutoff(f32 peak) { return larger(peak + (UNDERFLOW - 6), LOWEST); }

// Forward

TF_ONCE void furnish_forward(const Problem& p, Worker& w, Arena& arena) {
  const i64 depth = padded(p.depth), width = padded(p.width);
  w.turned_keys = arena.take(padded(p.keys) * depth), w.values = arena.take(p.keys * width);
  w.spare = arena.take(WIDTH * larger(depth, width)), w.queries = arena.take(HEIGHT * depth);
  w.scores = arena.take(HEIGHT * PITCH);
  w.state = {arena.take(HEIGHT), arena.take(HEIGHT * LANES), arena.take(HEIGHT * width)};
}

TF_ONCE void forward_block(Job& job, Worker& w, i64 unit, i64 item, bool) {
  const Problem& p = job.p;
  i64 offsets[OPERANDS];
  Tile tile = open(job, w, unit, item, offsets);
  const i64 depth = padded(p.depth), width = padded(p.width), rows = tile.bottom - tile.top;
  if (w.unit != unit) {
    w.unit = unit;
    w.key_size = pack(nullptr, w.turned_keys, w.spare, p.at[K], offsets[K], p.keys, p.depth);
    w.value_size = pack(w.values, nullptr, w.spare, p.at[V], offsets[V], p.keys, p.width);
  }
  read(w.queries, p.at[Q], offsets[Q] + tile.top * p.at[Q].row, rows, p.depth);
  const f32 largest = largest_dot(p, w, rows);
  const bool tame = largest < TAME;
  if ((w.fault |= p.flash && !tame)) return;
  const f32* ceilings = tame ? ceilings_of(job, tile, offsets, largest) : nullptr;
  start(w.state, rows, width);
  // The second pass takes the doubtful keys that count after all, as in a row that is wholly masked by a finite
  // number. Where numbers are not tame it starts again from the final peaks, so the same weights are zero as in eager.
  f32 low = DOUBTFUL, high = inf<f32>();
  for (int pass = 0; pass < 1 + (ceilings || !tame); ++pass) {
    if (pass && !tame) clear(w.state.totals, rows * LANES), clear(w.state.sums, rows * width);
    for (tile.right = 0; advance(tile, ceilings, p.keys, low, high);) {
      const i64 count = tile.right - tile.left;
      const Strided keys = {w.turned_keys + tile.left * depth, WIDTH, WIDTH * depth};
      multiply(w.scores, PITCH, {w.queries, depth, 1}, keys, rows, count, p.depth, false);
      w.fault |= p.score(p.slots, tile);
      weigh(w.state, w.scores, PITCH, rows, count, width, tame ? NEGLIGIBLE : UNDERFLOW);
      if (p.factor) w.fault |= p.factor(p.slots, tile);
      const Strided values = {w.values + tile.left * WIDTH, WIDTH, WIDTH * p.keys};
      multiply(w.state.sums, width, {w.scores, PITCH, 1}, values, rows, width, count, true);
    }
    low = inf<f32>(), high = bit_cast<f32>(bit_cast<u32>(DOUBTFUL) + 1);
    for (i64 i = 0; i < rows; ++i) low = -larger(-low, -cutoff(w.state.peaks[i]));
  }
  w.fault |= finish(p, offsets, w.state, 0, tile.top, rows);
}

// With few queries, the time goes into reading keys and values. All members of a unit share one reading.

TF_ONCE void furnish_few(const Problem& p, Worker& w, Arena& arena) {
  const i64 rows = p.members * p.queries, depth = padded(p.depth), width = padded(p.width);
  w.spare = arena.take(CHUNK * larger(depth, width)), w.queries = arena.take(rows * depth);
  w.scores = arena.take(rows * padded(p.keys));
  w.state = {arena.take(rows), arena.take(rows * LANES), arena.take(rows * width)};
}

// The chunk that starts at key `j`. Read where it lies, a row's last panel runs on into the rows after it.
TF_FN Strided chunk(Worker& w, const Matrix& x, i64 offset, i64 j, i64 keys, i64 columns) {
  const i64 rows = least(CHUNK, keys - j);
  if (x.type == F32 && x.column == 1 && padded(columns) - columns <= (keys - j - rows) * x.row) {
    f32* first = (f32*)x.data + offset + j * x.row;
    for (i64 n = CHUNK; x.row > columns && n < 2 * CHUNK; ++n) prefetch(first + n * x.row, columns * sizeof(f32));
    return {first, x.row, WIDTH};
  }
  read(w.spare, x, offset + j * x.row, rows, columns);
  return {w.spare, padded(columns), WIDTH};
}

TF_ONCE void forward_few(Job& job, Worker& w, i64 unit, i64 item, bool is_split) {
  const Problem& p = job.p;
  if (item && !is_split) return;
  const i64 first = unit * p.members + (is_split ? item * p.members / job.items : 0);
  const i64 members = unit * p.members + (is_split ? (item + 1) * p.members / job.items : p.members) - first;
  const i64 rows = members * p.queries, depth = padded(p.depth), width = padded(p.width);
  const i64 keys = p.keys, pitch = padded(keys);
  i64 offsets[OPERANDS];
  for (i64 m = 0; m < members; ++m) {
    p.locate(p.slots, first + m, offsets);
    read(w.queries + m * p.queries * depth, p.at[Q], offsets[Q], p.queries, p.depth);
  }
  for (i64 j = 0; j < keys; j += CHUNK) {
    const i64 count = least(CHUNK, keys - j);
    const Strided some = chunk(w, p.at[K], offsets[K], j, keys, p.depth);
    for (i64 i = 0; i < rows; ++i) dots(w.scores + i * pitch + j, w.queries + i * depth, some, count, p.depth);
  }
  auto apply = [&](Stage stage) {
    for (i64 m = 0; stage && m < members; ++m)
      w.fault |= stage(p.slots, {{first + m, 0, p.queries, 0, keys, w.scores + m * p.queries * pitch, pitch}});
  };
  apply(p.score);
  start(w.state, rows, width);
  weigh(w.state, w.scores, pitch, rows, keys, width, UNDERFLOW);
  apply(p.factor);
  for (i64 j = 0; j < keys; j += CHUNK) {
    const i64 count = least(CHUNK, keys - j);
    const Strided some = chunk(w, p.at[V], offsets[V], j, keys, p.width);
    multiply(w.state.sums, width, {w.scores + j, pitch, 1}, some, rows, width, count, true);
  }
  for (i64 i = 0; i < rows; ++i) clear(w.state.sums + i * width + p.width, width - p.width);
  for (i64 m = 0; m < members; ++m) {
    p.locate(p.slots, first + m, offsets);
    w.fault |= finish(p, offsets, w.state, m * p.queries, 0, p.queries);
  }
}

TF_FN int forward(const Problem& p) { return run(p, furnish_forward, forward_block, false, false); }
TF_FN int forward_with_few_queries(const Problem& p) { return run(p, furnish_few, forward_few, true, false); }

// Backward

TF_ONCE void furnish_backward(const Problem& p, Worker& w, Arena& arena) {
  const i64 depth = padded(p.depth), width = padded(p.width);
  w.keys = arena.take(p.keys * depth), w.turned_keys = arena.take(padded(p.keys) * depth);
  w.values = arena.take(padded(p.keys) * width), w.gradients = arena.take(p.keys * (depth + width));
  w.spare = arena.take(HEIGHT * larger(depth, width));
  w.queries = arena.take(HEIGHT * depth), w.cotangents = arena.take(HEIGHT * width);
  w.scores = arena.take(2 * HEIGHT * PITCH);
}

// The item before was claimed earlier, so some thread is at work on it.
TF_FN void await(const i64* progress, i64 keys) {
  while (__atomic_load_n(progress, __ATOMIC_ACQUIRE) < keys) sched_yield();
}

// The items of a unit add to the gradients of its keys and values in order. If they are split among threads, each
// follows the one before it along the keys.
TF_ONCE void backward_block(Job& job, Worker& w, i64 unit, i64 item, bool is_split) {
  const Problem& p = job.p;
  i64 offsets[OPERANDS];
  Tile tile = open(job, w, unit, item, offsets);
  const i64 depth = padded(p.depth), width = padded(p.width), rows = tile.bottom - tile.top;
  if (w.unit != unit) {
    w.unit = unit;
    w.key_size = pack(w.keys, w.turned_keys, w.spare, p.at[K], offsets[K], p.keys, p.depth);
    w.value_size = pack(nullptr, w.values, w.spare, p.at[V], offsets[V], p.keys, p.width);
  }
  f32* by_keys = is_split ? job.split + (unit - job.whole) * p.keys * (depth + width) : w.gradients;
  f32 *by_values = by_keys + p.keys * depth, *by_queries = w.spare;
  i64* progress = is_split ? job.progress + (unit - job.whole) * job.items + item : nullptr;
  if (item == 0) clear(by_keys, p.keys * (depth + width));
  read(w.queries, p.at[Q], offsets[Q] + tile.top * p.at[Q].row, rows, p.depth);
  read(w.cotangents, p.at[COTANGENT], offsets[COTANGENT] + tile.top * p.at[COTANGENT].row, rows, p.width);
  read(w.spare, p.at[OUT], offsets[OUT] + tile.top * p.at[OUT].row, rows, p.width);
  const f32 largest = largest_dot(p, w, rows);
  bool tame = largest < TAME && magnitude(w.cotangents, rows * width) < TAME;
  f32 low = inf<f32>(), facts[HEIGHT][3];
  for (i64 i = 0; i < rows; ++i) {
    auto of = [&](Operand x) { return ((const f32*)p.at[x].data)[offsets[x] + (tile.top + i) * p.at[x].row]; };
    Vec mean = {};
    for (i64 d = i * width; d < (i + 1) * width; d += LANES) {
      const Vec g = vector(w.cotangents + d);
      mean = mul_add(g, vector(w.spare + d), mean);
      if (!tame) mean += g - g;  // eager adds up key by key, where infinities of both signs meet
    }
    facts[i][0] = of(PEAK), facts[i][1] = p.flash ? 1 : of(SCALE), facts[i][2] = across<Sum>(mean);
    low = -larger(-low, -cutoff(facts[i][0]));
  }
  for (i64 i = 0; i < rows; ++i) tame &= abs(facts[i][0]) < inf<f32>() && abs(facts[i][1] * facts[i][2]) < inf<f32>();
  w.fault |= p.flash && !tame;
  clear(by_queries, rows * depth);
  const f32* ceilings = tame ? ceilings_of(job, tile, offsets, largest) : nullptr;
  f32* slopes = w.scores + tile.plane;
  tile.rows = facts[0], tile.floor = tame ? NEGLIGIBLE : UNDERFLOW;
  while (advance(tile, ceilings, p.keys, low, inf<f32>())) {
    const i64 left = tile.left, count = tile.right - left;
    const Strided turned_keys = {w.turned_keys + left * depth, WIDTH, WIDTH * depth};
    const Strided values = {w.values + left * width, WIDTH, WIDTH * width};
    const Strided keys = {w.keys + left * WIDTH, WIDTH, WIDTH * p.keys};
    multiply(w.scores, PITCH, {w.queries, depth, 1}, turned_keys, rows, count, p.depth, false);
    multiply(slopes, PITCH, {w.cotangents, width, 1}, values, rows, count, p.width, false);
    w.fault |= p.score(p.slots, tile);
    if (p.at[DQ].data) multiply(by_queries, depth, {slopes, PITCH, 1}, keys, rows, depth, count, true);
    if (progress && item) await(progress - 1, tile.right);
    const Strided queries = {w.queries, depth, WIDTH}, cotangents = {w.cotangents, width, WIDTH};
    if (p.at[DK].data) multiply(by_keys + left * depth, depth, {slopes, 1, PITCH}, queries, count, depth, rows, true);
    if (p.at[DV].data)
      multiply(by_values + left * width, width, {w.scores, 1, PITCH}, cotangents, count, width, rows, true);
    if (progress) __atomic_store_n(progress, tile.right, __ATOMIC_RELEASE);
  }
  write(p.at[DQ], offsets[DQ] + tile.top * p.at[DQ].row, by_queries, rows, p.depth);
  if (progress && item) await(progress - 1, p.keys);
  if (progress) __atomic_store_n(progress, p.keys, __ATOMIC_RELEASE);
  if (item < job.items - 1) return;
  write(p.at[DK], offsets[DK], by_keys, p.keys, p.depth);
  write(p.at[DV], offsets[DV], by_values, p.keys, p.width);
}

TF_FN int backward(const Problem& p) { return run(p, furnish_backward, backward_block, false, true); }

}  // namespace tf::attention
