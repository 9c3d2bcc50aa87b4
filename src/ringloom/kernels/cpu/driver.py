"""The native loop that runs a whole plan, on one thread or on several at once.

It reads tables of 64-bit words:

    task     its kernel's address, its first row, that prime's record, and how many tasks must finish before it
    kernel   the number of stages; then for each its tile size, its number of steps, and those steps
    step     its function, its prime's record as an offset from the task's, the number of operands, and those
    operand  (base, offset, row stride, shift), for the word bases[base] + offset + row·stride + (position >> shift)

Threads claim tasks in order, so a task that waits does so only for tasks that already have a thread. Base 0 is the
thread's own scratch memory. `state` holds the counts of claimed and of finished tasks, a cache line apart.

A thread that works alone may run several `entries` of a batch. The `width` bases are then followed by the bytes that
each moves from one entry to the next.
"""

from ringloom.kernels.cpu.emitter import ENTRY

# Two counters, each in a cache line of its own.
STATE_WORDS = 16
MAX_OPERANDS = 320
FIXED = 63  # the shift of an operand that does not move with the position

DRIVER = f"""
define internal void @await(ptr %finished, i64 %needed, ptr %yield) nounwind {{
start:
  br label %poll
poll:
  %spins = phi i64 [0, %start], [%more, %pending], [0, %rest]
  %seen = load atomic i64, ptr %finished acquire, align 8
  %enough = icmp uge i64 %seen, %needed
  br i1 %enough, label %done, label %pending
pending:
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, 4096
  br i1 %patient, label %poll, label %rest
rest:
  call i32 %yield()
  br label %poll
done:
  ret void
}}

define internal ptr @step(ptr %step, i64 %row, ptr %record, ptr %bases,
                          i64 %scratch, i64 %position, i64 %count, i64 %n) nounwind {{
start:
  %addresses = alloca i64, i64 {MAX_OPERANDS}
  %function = load ptr, ptr %step
  %distance.at = getelementptr i64, ptr %step, i64 1
  %distance = load i64, ptr %distance.at
  %prime = getelementptr i64, ptr %record, i64 %distance
  %operands.at = getelementptr i64, ptr %step, i64 2
  %operands = load i64, ptr %operands.at
  %first = getelementptr i64, ptr %step, i64 3
  br label %resolve
resolve:
  %i = phi i64 [0, %start], [%i.next, %resolve]
  %operand = phi ptr [%first, %start], [%operand.next, %resolve]
  %offset.at = getelementptr i64, ptr %operand, i64 1
  %stride.at = getelementptr i64, ptr %operand, i64 2
  %shift.at = getelementptr i64, ptr %operand, i64 3
  %operand.next = getelementptr i64, ptr %operand, i64 4
  %index = load i64, ptr %operand
  %offset = load i64, ptr %offset.at
  %stride = load i64, ptr %stride.at
  %shift = load i64, ptr %shift.at
  %shared.at = getelementptr i64, ptr %bases, i64 %index
  %shared = load i64, ptr %shared.at
  %own = icmp eq i64 %index, 0
  %base = select i1 %own, i64 %scratch, i64 %shared
  %down = mul i64 %row, %stride
  %along = lshr i64 %position, %shift
  %limb = add i64 %offset, %down
  %words = add i64 %limb, %along
  %bytes = shl i64 %words, 3
  %address = add i64 %base, %bytes
  %address.at = getelementptr i64, ptr %addresses, i64 %i
  store i64 %address, ptr %address.at
  %i.next = add i64 %i, 1
  %unresolved = icmp ult i64 %i.next, %operands
  br i1 %unresolved, label %resolve, label %run
run:
  call void %function(ptr %prime, ptr %addresses, i64 %count, i64 %position, i64 %n)
  ret ptr %operand.next
}}

define internal void @kernel(ptr %kernel, i64 %row, ptr %record, ptr %bases, i64 %scratch, i64 %n) nounwind {{
start:
  %stages = load i64, ptr %kernel
  %first = getelementptr i64, ptr %kernel, i64 1
  br label %stage
stage:
  %s = phi i64 [0, %start], [%s.next, %stage.end]
  %header = phi ptr [%first, %start], [%following, %stage.end]
  %size = load i64, ptr %header
  %steps.at = getelementptr i64, ptr %header, i64 1
  %steps = load i64, ptr %steps.at
  %body = getelementptr i64, ptr %header, i64 2
  br label %tile
tile:
  %position = phi i64 [0, %stage], [%position.next, %tile.end]
  br label %each
each:
  %k = phi i64 [0, %tile], [%k.next, %each]
  %current = phi ptr [%body, %tile], [%following, %each]
  %following = call ptr @step(ptr %current, i64 %row, ptr %record, ptr %bases, i64 %scratch,
                              i64 %position, i64 %size, i64 %n)
  %k.next = add i64 %k, 1
  %more.steps = icmp ult i64 %k.next, %steps
  br i1 %more.steps, label %each, label %tile.end
tile.end:
  %position.next = add i64 %position, %size
  %more.tiles = icmp ult i64 %position.next, %n
  br i1 %more.tiles, label %tile, label %stage.end
stage.end:
  %s.next = add i64 %s, 1
  %more.stages = icmp ult i64 %s.next, %stages
  br i1 %more.stages, label %stage, label %done
done:
  ret void
}}

define void {ENTRY}(ptr %tasks, i64 %count, i64 %n, ptr %bases, ptr %state, i64 %scratch, ptr %yield,
                    i64 %width, i64 %entries) nounwind {{
start:
  %finished = getelementptr i64, ptr %state, i64 {STATE_WORDS // 2}
  br label %entry
entry:
  %remaining = phi i64 [%entries, %start], [%fewer, %advance]
  br label %claim
claim:
  %index = atomicrmw add ptr %state, i64 1 monotonic
  %left = icmp ult i64 %index, %count
  br i1 %left, label %work, label %done
work:
  %kernel.at = getelementptr [4 x i64], ptr %tasks, i64 %index, i64 0
  %row.at = getelementptr i64, ptr %kernel.at, i64 1
  %record.at = getelementptr i64, ptr %kernel.at, i64 2
  %needed.at = getelementptr i64, ptr %kernel.at, i64 3
  %kernel = load ptr, ptr %kernel.at
  %row = load i64, ptr %row.at
  %record = load ptr, ptr %record.at
  %needed = load i64, ptr %needed.at
  call void @await(ptr %finished, i64 %needed, ptr %yield)
  call void @kernel(ptr %kernel, i64 %row, ptr %record, ptr %bases, i64 %scratch, i64 %n)
  atomicrmw add ptr %finished, i64 1 release
  br label %claim
done:
  call void @await(ptr %finished, i64 %count, ptr %yield)
  %fewer = sub i64 %remaining, 1
  %over = icmp eq i64 %fewer, 0
  br i1 %over, label %end, label %again
again:
  store i64 0, ptr %state
  store i64 0, ptr %finished
  br label %advance
advance:
  %b = phi i64 [0, %again], [%b.next, %advance]
  %base.at = getelementptr i64, ptr %bases, i64 %b
  %move.at = getelementptr i64, ptr %base.at, i64 %width
  %base = load i64, ptr %base.at
  %move = load i64, ptr %move.at
  %moved = add i64 %base, %move
  store i64 %moved, ptr %base.at
  %b.next = add i64 %b, 1
  %more = icmp ult i64 %b.next, %width
  br i1 %more, label %advance, label %entry
end:
  ret void
}}
"""
