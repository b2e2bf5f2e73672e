// A recurrent layer over a whole sequence, and its backward; see `tracer/recurrence.py`. Follows tiles.h.
//
// A task takes some rows of the batch and WIDTH units through one step: their products, and then the cell.
// Each sum runs in one order, so any number of threads gives the same bits.

namespace tf::recurrence {

template <class T> constexpr i64 VECTOR = VECTOR_BYTES / sizeof(T);
template <class T> constexpr i64 WIDTH = 2 * VECTOR<T>;
constexpr i64 TASK_ROWS = 8 * TILE_ROWS;

template <class V> TF_FN V multiply_add(V a, V b, V c) {
  if constexpr (sizeof(a[0]) == sizeof(f32)) return tf::multiply_add(a, b, c);
  else return a * b + c;
}

// sums[r] = x[r] times a panel, [depth][WIDTH]. With few rows there are several sums for each, to hide latency.
template <class T, int rows> TF_HOT void tile(const T* x, const T* panel, i64 depth, T (*sums)[WIDTH<T>]) {
  typedef typename Lanes<T, VECTOR<T>>::Type V;
  constexpr int ways = rows < 4 ? 4 / rows : 1;
  const V* w = (const V*)panel;
  V totals[rows * ways][2] = {};
  i64 k = 0;
  for (; k + ways <= depth; k += ways) {
    TF_UNROLL for (int n = 0; n < rows * ways; ++n) {
      const V factor = x[n % rows * depth + k + n / rows] - V{};
      TF_UNROLL for (int v = 0; v < 2; ++v)
        totals[n][v] = multiply_add(factor, w[2 * (k + n / rows) + v], totals[n][v]);
    }
  }
  TF_UNROLL for (int r = 0; r < rows; ++r) {
    TF_UNROLL for (int v = 0; v < 2; ++v) {
      V total = totals[r][v];
      TF_UNROLL for (int way = 1; way < ways; ++way) total += totals[way * rows + r][v];
      if constexpr (ways > 1)
        for (i64 rest = k; rest < depth; ++rest) total += x[r * depth + rest] * w[2 * rest + v];
      __builtin_memcpy(&sums[r][v * VECTOR<T>], &total, sizeof(V));
    }
  }
}

template <class T> TF_ONCE void multiply(const T* x, i64 rows, const T* panel, i64 depth, T (*sums)[WIDTH<T>]) {
  i64 r = 0;
  for (; r + 6 <= rows && rows - r != 8; r += 6) tile<T, 6>(x + r * depth, panel, depth, sums + r);
  for (; r + 4 <= rows; r += 4) tile<T, 4>(x + r * depth, panel, depth, sums + r);
  for (; r + 2 <= rows; r += 2) tile<T, 2>(x + r * depth, panel, depth, sums + r);
  if (r < rows) tile<T, 1>(x + r * depth, panel, depth, sums + r);
}

template <class T> TF_FN T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// Cells, for one unit. `kept` begins with the state before the step. In `step_back`, `state` has the gradients
// of the new state, and gets those of the old one that do not pass through the weight.

template <bool is_relu> struct Plain {
  static constexpr int GATES = 1, STATES = 1, KEPT = 2, HAS_OWN_BIAS = false;
  template <class T> TF_FN void step(const T* x, const T* hidden, T* kept, T* state) {
    const T sum = x[0] + hidden[0];
    state[0] = kept[1] = is_relu ? select(sum < 0, T(0), sum) : tanh(sum);
  }
  template <class T> TF_FN void step_back(const T* kept, T* state, T* x, T*) {
    x[0] = is_relu ? select(kept[1] <= 0, T(0), state[0]) : state[0] * (1 - kept[1] * kept[1]);
    state[0] = 0;
  }
};
typedef Plain<false> rnn_tanh;
typedef Plain<true> rnn_relu;

struct gru {
  static constexpr int GATES = 3, STATES = 1, KEPT = 5, HAS_OWN_BIAS = true;
  template <class T> TF_FN void step(const T* x, const T* hidden, T* kept, T* state) {
    const T reset = sigmoid(x[0] + hidden[0]), update = sigmoid(x[1] + hidden[1]);
    const T fresh = tanh(x[2] + hidden[2] * reset);
    kept[1] = reset, kept[2] = update, kept[3] = fresh, kept[4] = hidden[2];
    state[0] = (kept[0] - fresh) * update + fresh;
  }
  template <class T> TF_FN void step_back(const T* kept, T* state, T* x, T* hidden) {
    const T reset = kept[1], update = kept[2], fresh = kept[3];
    x[2] = state[0] * (1 - update) * (1 - fresh * fresh);
    hidden[0] = x[0] = x[2] * kept[4] * reset * (1 - reset);
    hidden[1] = x[1] = state[0] * (kept[0] - fresh) * update * (1 - update);
    hidden[2] = x[2] * reset;
    state[0] *= update;
  }
};

struct lstm {
  static constexpr int GATES = 4, STATES = 2, KEPT = 6, HAS_OWN_BIAS = false;
  template <class T> TF_FN void step(const T* x, const T* hidden, T* kept, T* state) {
    const T enter = sigmoid(x[0] + hidden[0]), forget = sigmoid(x[1] + hidden[1]);
    const T fresh = tanh(x[2] + hidden[2]), leave = sigmoid(x[3] + hidden[3]);
    kept[2] = enter, kept[3] = forget, kept[4] = fresh, kept[5] = leave;
    state[1] = forget * kept[1] + enter * fresh;
    state[0] = leave * tanh(state[1]);
  }
  template <class T> TF_FN void step_back(const T* kept, T* state, T* x, T*) {
    const T enter = kept[2], forget = kept[3], fresh = kept[4], leave = kept[5];
    const T squashed = tanh(forget * kept[1] + enter * fresh);
    const T g = state[1] + state[0] * leave * (1 - squashed * squashed);
    x[0] = g * fresh * enter * (1 - enter), x[1] = g * kept[1] * forget * (1 - forget);
    x[2] = g * enter * (1 - fresh * fresh), x[3] = state[0] * squashed * leave * (1 - leave);
    state[0] = 0, state[1] = g * forget;
  }
};

// A step for some units of one row. Gates lie `size` apart, states `plane` apart, and what is kept `part` apart.

template <class Cell, bool keeps, class T>
TF_HOT void step_units(const T* projected, const T* sums, const T* bias, T* last, T* output, T* saved, i64 units,
                       i64 size, i64 plane, i64 part) {
  auto unit = [=](i64 j) __attribute__((always_inline)) {
    T x[Cell::GATES], hidden[Cell::GATES], kept[Cell::KEPT], state[Cell::STATES];
    TF_UNROLL for (int g = 0; g < Cell::GATES; ++g) {
      x[g] = projected[g * size + j];
      hidden[g] = sums[g * TASK_ROWS * WIDTH<T> + j] + bias[g * WIDTH<T> + j];
    }
    TF_UNROLL for (int s = 0; s < Cell::STATES; ++s) kept[s] = last[s * plane + j];
    Cell::step(x, hidden, kept, state);
    TF_UNROLL for (int s = 0; s < Cell::STATES; ++s) last[s * plane + j] = state[s];
    TF_UNROLL for (int k = 0; k < Cell::KEPT * keeps; ++k) saved[k * part + j] = kept[k];
    output[j] = state[0];
  };
#pragma omp simd
  for (i64 j = 0; j < units; ++j) unit(j);
}

template <class Cell, class T>
TF_HOT void step_units_back(const T* saved, const T* arriving, const T* sums, T* carried, T* by_x, T* by_hidden,
                            i64 units, i64 size, i64 plane, i64 part) {
  auto unit = [=](i64 j) __attribute__((always_inline)) {
    T x[Cell::GATES], hidden[Cell::GATES], kept[Cell::KEPT], state[Cell::STATES];
    TF_UNROLL for (int k = 0; k < Cell::KEPT; ++k) kept[k] = saved[k * part + j];
    TF_UNROLL for (int s = 0; s < Cell::STATES; ++s) state[s] = carried[s * plane + j];
    state[0] += sums[j] + arriving[j];
    Cell::step_back(kept, state, x, hidden);
    TF_UNROLL for (int s = 0; s < Cell::STATES; ++s) carried[s * plane + j] = state[s];
    TF_UNROLL for (int g = 0; g < Cell::GATES; ++g) by_x[g * size + j] = x[g];
    TF_UNROLL for (int g = 0; g < Cell::GATES * Cell::HAS_OWN_BIAS; ++g) by_hidden[g * size + j] = hidden[g];
  };
#pragma omp simd
  for (i64 j = 0; j < units; ++j) unit(j);
}

// All are contiguous. `panels` is room for the weight, with the units rounded up to whole panels.
template <class T> struct Layer {
  T *outputs, *initial, *last, *kept, *weight, *bias, *projected, *hidden, *panels;
  i64 steps, batch, size, reverse, threads;

  i64 blocks() const { return ceil_div(size, WIDTH<T>); }
  i64 time(i64 step) const { return reverse ? steps - 1 - step : step; }
};

// Calls `task(block, first row, rows, first unit, units)` for all of a step. A thread gets the same ones each time.
template <class T, class Task> TF_FN void for_tasks(const Layer<T>& p, i64 batch, i64 gates, Task task) {
  // Threads share out the rows, which are independent, unless each needs its cache for a part of the weight.
  const bool by_rows = gates * p.size * p.size <= BLOCK_FLOATS && batch >= 2 * TILE_ROWS;
  const i64 height = ceil_div(batch, round_up(ceil_div(batch, TASK_ROWS), by_rows ? 2 : 1));
  const i64 groups = ceil_div(batch, height), blocks = p.blocks(), count = blocks * groups;
  auto run = [&](i64 number) {
    const i64 block = by_rows ? number % blocks : number / groups, left = block * WIDTH<T>;
    const i64 top = (by_rows ? number / blocks : number % groups) * height;
    task(block, top, minimum(height, batch - top), left, minimum(WIDTH<T>, p.size - left));
  };
  if (p.threads == 1 || maximum<i64>(batch, 4) * gates * p.size * (p.size + 32) < 2 * THREADED_PRODUCTS) {
    for (i64 number = 0; number < count; ++number) run(number);
    return;
  }
#pragma omp parallel for num_threads(p.threads)
  for (i64 number = 0; number < count; ++number) run(number);
}

template <class Cell, class T, bool keeps> TF_FN void forward(const Layer<T>& p) {
  constexpr int GATES = Cell::GATES, STATES = Cell::STATES;
  const i64 size = p.size, plane = p.batch * size, part = p.steps * plane;
  auto panel = [&](i64 block, int gate) { return p.panels + (block * GATES + gate) * size * WIDTH<T>; };
  for_tasks(p, 1, GATES, [&](i64 block, i64, i64, i64 left, i64 units) {
    for (int gate = 0; gate < GATES; ++gate) {
      const T* from = p.weight + (gate * size + left) * size;
      T* to = panel(block, gate);
      if (units < WIDTH<T>) __builtin_memset(to, 0, size * WIDTH<T> * sizeof(T));
      if constexpr (sizeof(T) == sizeof(f32)) transpose_block(from, size, units, size, to, WIDTH<T>);
      else
        for (i64 k = 0; k < size; ++k)
          for (i64 j = 0; j < units; ++j) to[k * WIDTH<T> + j] = from[j * size + k];
    }
  });
  __builtin_memcpy(p.last, p.initial, STATES * plane * sizeof(T));
  for (i64 step = 0; step < p.steps; ++step) {
    const T* before = step ? p.outputs + p.time(step - 1) * plane : p.initial;
    for_tasks(p, p.batch, GATES, [&](i64 block, i64 top, i64 rows, i64 left, i64 units) {
      alignas(64) T sums[GATES][TASK_ROWS][WIDTH<T>], bias[GATES][WIDTH<T>] = {};
      for (int gate = 0; gate < GATES; ++gate) {
        for (i64 row = p.time(step) * p.batch + top, r = 0; r < rows; ++r)
          __builtin_prefetch(p.projected + ((row + r) * GATES + gate) * size + left + units - 1);
        multiply(before + top * size, rows, panel(block, gate), size, sums[gate]);
        if (p.bias) __builtin_memcpy(bias[gate], p.bias + gate * size + left, units * sizeof(T));
      }
      for (i64 r = 0; r < rows; ++r) {
        const i64 row = p.time(step) * p.batch + top + r, at = row * size + left;
        step_units<Cell, keeps>(p.projected + row * GATES * size + left, sums[0][r], bias[0],
                                p.last + (top + r) * size + left, p.outputs + at, keeps ? p.kept + at : nullptr,
                                units, size, plane, part);
      }
    });
  }
}

// Here `outputs` and `last` hold gradients, and `initial`, `projected` and `hidden` get theirs.
template <class Cell, class T> TF_FN void backward(const Layer<T>& p) {
  constexpr int GATES = Cell::GATES, STATES = Cell::STATES;
  const i64 size = p.size, depth = GATES * size, plane = p.batch * size, part = p.steps * plane;
  for_tasks(p, 1, GATES, [&](i64 block, i64, i64, i64 left, i64 units) {
    T* to = p.panels + block * depth * WIDTH<T>;
    if (units < WIDTH<T>) __builtin_memset(to, 0, depth * WIDTH<T> * sizeof(T));
    for (i64 k = 0; k < depth; ++k) __builtin_memcpy(to + k * WIDTH<T>, p.weight + k * size + left, units * sizeof(T));
  });
  __builtin_memcpy(p.initial, p.last, STATES * plane * sizeof(T));
  for (i64 step = p.steps - 1; step >= -1; --step) {
    for_tasks(p, p.batch, GATES, [&](i64 block, i64 top, i64 rows, i64 left, i64 units) {
      alignas(64) T sums[TASK_ROWS][WIDTH<T>];
      for (i64 row = p.time(step) * p.batch + top, r = 0; r < rows && step >= 0; ++r)
        for (int k = 0; k < Cell::KEPT; ++k) __builtin_prefetch(p.kept + k * part + (row + r) * size + left + units - 1);
      if (step == p.steps - 1) __builtin_memset(sums, 0, sizeof(sums));
      else
        multiply(p.hidden + (p.time(step + 1) * p.batch + top) * depth, rows, p.panels + block * depth * WIDTH<T>,
                 depth, sums);
      for (i64 r = 0; r < rows; ++r) {
        const i64 row = p.time(step) * p.batch + top + r, at = row * size + left;
        T* carried = p.initial + (top + r) * size + left;
        if (step < 0)
          for (i64 j = 0; j < units; ++j) carried[j] += sums[r][j];
        else
          step_units_back<Cell>(p.kept + at, p.outputs + at, sums[r], carried, p.projected + row * depth + left,
                                p.hidden + row * depth + left, units, size, plane, part);
      }
    });
  }
}

}  // namespace tf::recurrence
