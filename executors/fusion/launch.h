// Launches a run of kernels (runs.py), from number `done` on. Stops at the first that gives a status other than 0.
//
// table[0] is the number of kernels, and table[1 + n] where the entry of kernel n begins. An entry has a
// function's address, the number of its arguments, and for each of them a position in `bases` and what to add to that.

extern "C" int tf_launch(const u64* table, const u64* bases, i64* done) {
  for (; *done < i64(table[0]); ++*done) {
    const u64* entry = table + table[1 + *done];
    u64 slots[entry[1]];
    for (u64 n = 0; n < entry[1]; ++n) slots[n] = bases[entry[2 + 2 * n]] + entry[3 + 2 * n];
    if (const int status = ((int (*)(const u64*))entry[0])(slots)) return status;
  }
  return 0;
}
