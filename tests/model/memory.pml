/* Shared words behind store buffers. A store becomes visible at any later time, and may overtake stores
 * to other words unless it is a release. Loads are in order, so acquires are taken for granted. */

/* The words of shm::Segment, and one of Control. */
#define PARKED 0
#define SLEEPS 1
#define INPUT_TAIL 2
#define INPUT_HEAD 3
#define DECISION_TAIL 4
#define DECISION_HEAD 5
#define NEWS 6
#define DOZING 7
#define INPUT(i) (8 + (i) % SLOTS)
#define DECISION(i) (8 + SLOTS + (i) % SLOTS)
#define WORDS (8 + 2 * SLOTS)

byte memory[WORDS];

/* Word, value, and whether it is a release. A store waits for room. */
#define STORE_BUFFER [4] of { byte, byte, bool }

#define store(buffer, word, value) buffer ! word, value, false

/* Each has a name, by which it can be taken out. */
#define release(buffer, word, value, name) buffer ! word, value, (WITHOUT != name)
#define fence(buffer, name) (len(buffer) == 0 || WITHOUT == name)

/* A system call that tells another thread something also shows it all earlier stores. */
#define system_call(buffer) (len(buffer) == 0)

/* The oldest store to a word, unless those are releases. */
#define overtake(word) d_step { buffer ?? eval(word), value, false; memory[word] = value; value = 0 }

proctype drain(chan buffer) {
  byte word, value;
end:
  do
  :: d_step { buffer ? word, value, _; memory[word] = value; word = 0; value = 0 }
  :: overtake(PARKED)
  :: overtake(SLEEPS)
  :: overtake(NEWS)
  :: overtake(INPUT_TAIL)
  :: overtake(DECISION_TAIL)
  :: overtake(INPUT(0))
  :: overtake(INPUT(1))
  :: overtake(DECISION(0))
  :: overtake(DECISION(1))
  od
}
