#!lua name=tool_loop
-- The tool_loop preset as Redis functions, written by hand for speed.
--
--   FCALL open 1 KEY NOW_MS [VAR VALUE]...
--   FCALL EVENT 1 KEY NOW_MS RUN CALL INDEX [FIELD]...   fields in the preset's order; 0 is no run or call
--   FCALL fire_timers 0 NOW_MS                           gives KEY, DECISION, KEY, DECISION...
--
-- A decision is {status, run, state}. If the step issued a call, its id, count and args follow. If it
-- ended the session, 0, 0 and the result follow.
--
-- A session is one packed string, so a step costs a GET and a SET. The caller brings the time, which
-- saves a third command. Lua's numbers are exact up to 2^53, where agentgpu's have 64 bits.

local APPLIED, TIMER, DUPLICATE, STALE, IGNORED, REFUSED = 0, 1, 2, 3, 4, 5

local THINKING, BACKING_OFF, ACTING, LISTENING = 1, 2, 3, 4
local DONE, CANCELLED, FAILED, LOOPING, OUT_OF_STEPS, OUT_OF_TOKENS, TOO_MANY_TOOLS, FAULTED =
  5, 6, 7, 8, 9, 10, 11, 12
local STATE_NAMES = {
  "thinking", "backing_off", "acting", "listening",
  "done", "cancelled", "failed", "looping", "out_of_steps", "out_of_tokens", "too_many_tools", "faulted",
}

local COPIES_MAX = 256
local NEVER = 2 ^ 53
local TIMERS, RUNS = "timers", "runs"

-- The session in hand. Upvalues are faster than a table, and leave no garbage.
local key, now_ms
local run, state, call, copies, pending, due_ms, queued_ms
local answered -- For a join, a byte for each copy.
local max_steps, max_tokens, max_repeats, max_parallel, max_attempts
local backoff_ms, model_timeout_ms, tool_timeout_ms, turns
local steps, tokens, attempts, delay_ms, tool_calls, failed_tools, repeats, last_signature, earlier_signature

local LAYOUT = "ddddddd" .. "ddddddddd" .. "ddddddddd" .. "s"

local function fetch()
  local packed = redis.call("GET", key)
  if not packed then return false end
  run, state, call, copies, pending, due_ms, queued_ms,
  max_steps, max_tokens, max_repeats, max_parallel, max_attempts,
  backoff_ms, model_timeout_ms, tool_timeout_ms, turns,
  steps, tokens, attempts, delay_ms, tool_calls, failed_tools, repeats, last_signature, earlier_signature,
  answered = struct.unpack(LAYOUT, packed)
  return true
end

-- The sorted set is touched only for a timer that is earlier than the session's entry there.
-- `fire_timers` puts an entry back if it proves too early.
local function store()
  if due_ms < queued_ms then
    queued_ms = due_ms
    redis.call("ZADD", TIMERS, due_ms, key)
  end
  redis.call("SET", key, struct.pack(LAYOUT,
    run, state, call, copies, pending, due_ms, queued_ms,
    max_steps, max_tokens, max_repeats, max_parallel, max_attempts,
    backoff_ms, model_timeout_ms, tool_timeout_ms, turns,
    steps, tokens, attempts, delay_ms, tool_calls, failed_tools, repeats, last_signature, earlier_signature,
    answered))
end

-- The automatic rules. Each leads to a final state, so one pass is enough.
local function settle(target)
  if target == THINKING then
    if steps >= max_steps then return OUT_OF_STEPS end
    if tokens >= max_tokens then return OUT_OF_TOKENS end
  elseif target == ACTING then
    if repeats >= max_repeats then return LOOPING end
    if tool_calls > max_parallel then return TOO_MANY_TOOLS end
    if tool_calls > COPIES_MAX then return FAULTED end
  elseif target == LISTENING then
    if turns <= 0 then return DONE end
  elseif target == BACKING_OFF then
    if attempts >= max_attempts then return FAILED end
  end
  return target
end

local function arm(timeout_ms)
  due_ms = now_ms + (timeout_ms > 1 and timeout_ms or 1)
end

local function issue(count, timeout_ms)
  call, copies, pending = call + 1, count, count
  if count > 1 then answered = string.rep("-", count) end
  arm(timeout_ms)
end

local function enter(target, status)
  state, copies, pending, answered, due_ms = settle(target), 0, 0, "", NEVER
  local name = STATE_NAMES[state]
  if state == THINKING then
    issue(1, model_timeout_ms)
    return { status, run, name, call, 1, steps + 1, attempts + 1, failed_tools }
  elseif state == ACTING then
    issue(tool_calls, tool_timeout_ms)
    return { status, run, name, call, tool_calls, steps }
  elseif state == LISTENING then
    return { status, run, name }
  elseif state == BACKING_OFF then
    arm(delay_ms + math.floor(math.random() * math.floor(delay_ms / 2)))
    return { status, run, name }
  elseif state == FAULTED then
    return { status, run, name, 0, 0 }
  end
  local detail = state == FAILED and attempts or state == TOO_MANY_TOOLS and tool_calls or nil
  return { status, run, name, 0, 0, steps, tokens, detail }
end

local function unchanged(status)
  return { status, run, STATE_NAMES[state] }
end

local function backoff()
  return backoff_ms * 2 ^ math.max(math.min(attempts, 6), 0)
end

-- The rules of each event. They give the next state, STAY, or nothing if none matches.
local STAY = 0

local function on_reply(new_tokens, new_tool_calls, signature)
  if state ~= THINKING then return end
  steps, tokens, attempts, failed_tools = steps + 1, tokens + new_tokens, 0, 0
  if new_tool_calls <= 0 then
    turns, repeats, earlier_signature, last_signature = turns - 1, 0, 0, 0
    return LISTENING
  end
  local seen = signature ~= 0 and (signature == last_signature or signature == earlier_signature)
  tool_calls, repeats = new_tool_calls, seen and repeats + 1 or 0
  earlier_signature, last_signature = last_signature, signature
  return ACTING
end

local function on_failure(retry_after_ms, permanent)
  if state ~= THINKING then return end
  if permanent ~= 0 then
    attempts = attempts + 1
    return FAILED
  end
  attempts, delay_ms = attempts + 1, math.max(retry_after_ms, backoff())
  return BACKING_OFF
end

local function on_result(failed)
  if state ~= ACTING then return end
  if failed ~= 0 then failed_tools = failed_tools + 1 end
  return pending == 0 and THINKING or STAY
end

local function on_message()
  if state == LISTENING then return THINKING end
end

local function on_cancel()
  return CANCELLED
end

local function on_timeout()
  if state == THINKING then
    attempts, delay_ms = attempts + 1, backoff()
    return BACKING_OFF
  end
  if state == ACTING then failed_tools = failed_tools + pending end
  return THINKING
end

-- Counts an answer to a call. Gives a status if it can't be taken.
local function take_answer(answered_call, index)
  if answered_call ~= call or copies == 0 then return STALE end
  if index < 0 or index >= copies then return REFUSED end
  if copies > 1 then
    if string.sub(answered, index + 1, index + 1) == "+" then return DUPLICATE end
    answered = string.sub(answered, 1, index) .. "+" .. string.sub(answered, index + 2)
  end
  pending = pending - 1
end

local function register_event(name, rules)
  redis.register_function(name, function(keys, args)
    key, now_ms = keys[1], args[1] + 0
    if not fetch() then return { REFUSED, 0, "" } end
    local event_run, event_call = args[2] + 0, args[3] + 0
    if state >= DONE or (event_run ~= 0 and event_run ~= run) then return unchanged(STALE) end
    local objection = event_call ~= 0 and take_answer(event_call, args[4] + 0)
    if objection then return unchanged(objection) end

    local target = rules((args[5] or 0) + 0, (args[6] or 0) + 0, (args[7] or 0) + 0)
    if not target then return unchanged(IGNORED) end
    local decision = target == STAY and unchanged(APPLIED) or enter(target, APPLIED)
    store()
    return decision
  end)
end

register_event("reply", on_reply)
register_event("failure", on_failure)
register_event("result", on_result)
register_event("message", on_message)
register_event("cancel", on_cancel)

redis.register_function("open", function(keys, args)
  key, now_ms = keys[1], args[1] + 0
  if fetch() then return unchanged(DUPLICATE) end
  local given = {}
  for i = 2, #args, 2 do given[args[i]] = args[i + 1] + 0 end
  max_steps, max_tokens = given.max_steps or 50, given.max_tokens or 1000000
  max_repeats, max_parallel = given.max_repeats or 3, given.max_parallel or 128
  max_attempts, backoff_ms, turns = given.max_attempts or 5, given.backoff_ms or 500, given.turns or 1
  model_timeout_ms, tool_timeout_ms = given.model_timeout_ms or 120000, given.tool_timeout_ms or 300000
  steps, tokens, attempts, delay_ms, tool_calls, failed_tools = 0, 0, 0, 0, 0, 0
  repeats, last_signature, earlier_signature = 0, 0, 0
  run, call, queued_ms = redis.call("INCR", RUNS), 0, NEVER
  local decision = enter(THINKING, APPLIED)
  store()
  return decision
end)

redis.register_function("fire_timers", function(_, args)
  now_ms = args[1] + 0
  local fired = {}
  for _, due_key in ipairs(redis.call("ZRANGE", TIMERS, "-inf", now_ms, "BYSCORE")) do
    key = due_key
    redis.call("ZREM", TIMERS, key)
    fetch()
    queued_ms = NEVER
    if due_ms <= now_ms then
      table.insert(fired, key)
      table.insert(fired, enter(on_timeout(), TIMER))
    end
    store()
  end
  return fired
end)
