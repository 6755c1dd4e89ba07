#!lua name=tool_loop
-- perf/peers/tool_loop.toml as Redis functions, written by hand for speed.
--
--   FCALL open 1 KEY NOW_MS [VAR VALUE]...
--   FCALL EVENT 1 KEY NOW_MS RUN CALL INDEX [FIELD]...   fields in the program's order; 0 is no run or call
--   FCALL close 1 KEY NOW_MS RUN
--   FCALL fire_timers 0 NOW_MS                           gives KEY, DECISION, KEY, DECISION...
--
-- A decision is {status, run, state}. If the step issued a call, its id, count and args follow. If it
-- ended the session, 0, 0 and the result follow.
--
-- A session is one packed string, so a step costs a GET and a SET. The caller brings the time, which
-- saves a third command. Lua's numbers are exact up to 2^53, where agentgpu's have 64 bits. There are no
-- owners here: a call counts as delivered when it is issued.

local APPLIED, TIMER, DUPLICATE, STALE, IGNORED, REFUSED = 0, 1, 2, 3, 4, 5

-- Where a step can rest. The states that it only passes through are functions below.
local THINKING, ACTING, LISTENING, BACKING_OFF, RESERVING, QUEUEING = 1, 2, 3, 4, 5, 6
local DONE, CANCELLED, FAILED, DECLINED, CUT_OFF, OUT_OF_BUDGET, FAULTED = 7, 8, 9, 10, 11, 12, 13
local OUT_OF_STEPS, OUT_OF_TOOL_CALLS, OUT_OF_TOKENS, OUT_OF_COST, OUT_OF_TIME, LOOPING, TOO_MANY_TOOLS =
  14, 15, 16, 17, 18, 19, 20
local STATE_NAMES = {
  "thinking", "acting", "listening", "backing_off", "reserving", "queueing",
  "done", "cancelled", "failed", "refused", "cut_off", "out_of_budget", "faulted",
  "out_of_steps", "out_of_tool_calls", "out_of_tokens", "out_of_cost", "out_of_time", "looping", "too_many_tools",
}

local COPIES_MAX = 256
local NEVER = 2 ^ 53
local TIMERS, RUNS = "timers", "runs"

-- The session in hand. Upvalues are faster than a table, and leave no garbage.
local key, now_ms, is_answer
local run, state, call, copies, pending, opened_ms, timeout_due_ms, deadline_due_ms, queued_ms
local answered -- For a join, a byte for each copy.
local max_steps, max_tool_calls, max_tokens, max_cost, max_ms, max_repeats, max_parallel, max_attempts
local backoff_ms, model_timeout_ms, tool_timeout_ms, turns, wrap_up, reserve
local steps, turn_start, tool_calls, tokens, cost, attempts, delay_ms, asked, failed_tools
local repeats, last_signature, earlier_signature, messages, seen
local limit -- The ending for the one that was reached, or 0.

local LAYOUT = "ddddddddd" .. "dddddddd" .. "dddddd" .. "ddddddddd" .. "dddddd" .. "s"

local function fetch()
  local packed = redis.call("GET", key)
  if not packed then return false end
  run, state, call, copies, pending, opened_ms, timeout_due_ms, deadline_due_ms, queued_ms,
  max_steps, max_tool_calls, max_tokens, max_cost, max_ms, max_repeats, max_parallel, max_attempts,
  backoff_ms, model_timeout_ms, tool_timeout_ms, turns, wrap_up, reserve,
  steps, turn_start, tool_calls, tokens, cost, attempts, delay_ms, asked, failed_tools,
  repeats, last_signature, earlier_signature, messages, seen, limit,
  answered = struct.unpack(LAYOUT, packed)
  return true
end

-- The sorted set is touched only for a timer that is earlier than the session's entry there.
-- `fire_timers` puts an entry back if it proves too early.
local function store()
  local due_ms = timeout_due_ms < deadline_due_ms and timeout_due_ms or deadline_due_ms
  if due_ms < queued_ms then
    queued_ms = due_ms
    redis.call("ZADD", TIMERS, due_ms, key)
  end
  redis.call("SET", key, struct.pack(LAYOUT,
    run, state, call, copies, pending, opened_ms, timeout_due_ms, deadline_due_ms, queued_ms,
    max_steps, max_tool_calls, max_tokens, max_cost, max_ms, max_repeats, max_parallel, max_attempts,
    backoff_ms, model_timeout_ms, tool_timeout_ms, turns, wrap_up, reserve,
    steps, turn_start, tool_calls, tokens, cost, attempts, delay_ms, asked, failed_tools,
    repeats, last_signature, earlier_signature, messages, seen, limit,
    answered))
end

-- The automatic rules. Each function gives the state where the step rests.
local function think()
  seen = messages
  return THINKING
end

local function stopping(reached)
  limit = reached
  if wrap_up == 0 or steps - turn_start >= max_steps then return limit end
  return reserve > 0 and RESERVING or think()
end

local function vetting()
  if repeats >= max_repeats then return stopping(LOOPING) end
  if asked > max_parallel then return stopping(TOO_MANY_TOOLS) end
  if tool_calls + asked > max_tool_calls then return stopping(OUT_OF_TOOL_CALLS) end
  tool_calls = tool_calls + asked
  return asked > COPIES_MAX and FAULTED or ACTING
end

local function checking()
  if limit ~= 0 then return stopping(limit) end
  if tokens >= max_tokens then return stopping(OUT_OF_TOKENS) end
  if cost >= max_cost then return stopping(OUT_OF_COST) end
  if now_ms - opened_ms >= max_ms then return stopping(OUT_OF_TIME) end
  if asked > 0 then return vetting() end
  if steps - turn_start + (wrap_up ~= 0 and 1 or 0) >= max_steps then return stopping(OUT_OF_STEPS) end
  return reserve > 0 and RESERVING or think()
end

local function listening()
  if messages > seen then return checking() end
  return turns <= 0 and DONE or LISTENING
end

local function failing()
  return limit ~= 0 and limit or FAILED
end

local function backing_off(retry_after_ms)
  delay_ms = math.max(retry_after_ms, backoff_ms * 2 ^ math.max(math.min(attempts, 6), 0))
  attempts = attempts + 1
  return attempts >= max_attempts and failing() or BACKING_OFF
end

local function due_after(ms)
  return now_ms + (ms > 1 and ms or 1)
end

local function random(bound)
  return math.floor(math.random() * math.floor(bound))
end

local function issue(count)
  call, copies, pending = call + 1, count, count
  if count > 1 then answered = string.rep("-", count) end
end

local function enter(target, status)
  state, copies, pending, answered, timeout_due_ms = target, 0, 0, "", NEVER
  local name = STATE_NAMES[state]
  if state == THINKING then
    issue(1)
    timeout_due_ms = due_after(model_timeout_ms)
    return { status, run, name, call, 1, steps + 1, attempts + 1, failed_tools, seen, limit ~= 0 and 1 or 0 }
  elseif state == ACTING then
    issue(asked)
    timeout_due_ms = due_after(tool_timeout_ms)
    return { status, run, name, call, asked, steps }
  elseif state == RESERVING then
    issue(1)
    return { status, run, name, call, 1, reserve }
  elseif state < DONE then
    if state == BACKING_OFF then timeout_due_ms = due_after(delay_ms + random(delay_ms / 2)) end
    if state == QUEUEING then timeout_due_ms = due_after(math.floor(backoff_ms / 2) + random(backoff_ms)) end
    return { status, run, name }
  end
  deadline_due_ms = NEVER
  if state == FAULTED then return { status, run, name, 0, 0 } end
  local detail = state == FAILED and attempts or (state == TOO_MANY_TOOLS or state == OUT_OF_TOOL_CALLS) and asked or nil
  return { status, run, name, 0, 0, steps, tool_calls, tokens, cost, messages, detail }
end

local function unchanged(status)
  return { status, run, STATE_NAMES[state] }
end

-- The rules of each event. They give the next state, STAY, or nothing if none matches.
local STAY = 0

local function staying()
  if state == ACTING and pending == 0 then
    asked = 0
    return checking()
  end
  if state == THINKING and is_answer then timeout_due_ms = due_after(model_timeout_ms) end
  if state == LISTENING and (messages > seen or turns <= 0) then return listening() end
  return STAY
end

local function on_reply(new_tokens, new_tool_calls, signature, new_cost, stop)
  if state ~= THINKING then return end
  steps, tokens, cost = steps + 1, tokens + new_tokens, cost + new_cost
  if limit ~= 0 then return limit end
  if stop == 1 then return CUT_OFF end
  if stop == 2 then return DECLINED end
  attempts, failed_tools = 0, 0
  if new_tool_calls <= 0 and stop ~= 3 then
    if turns > 1 then turn_start = steps end
    turns, repeats, earlier_signature, last_signature = turns - 1, 0, 0, 0
    return listening()
  end
  local is_repeat = signature ~= 0 and (signature == last_signature or signature == earlier_signature)
  asked, repeats = new_tool_calls, is_repeat and repeats + 1 or 0
  earlier_signature, last_signature = last_signature, signature
  return checking()
end

local function on_failure(retry_after_ms, permanent)
  if state ~= THINKING then return end
  if permanent == 0 then return backing_off(retry_after_ms) end
  attempts = attempts + 1
  return failing()
end

local function on_lost()
  if state == THINKING then return checking() end
end

local function on_result(failed, new_tokens, new_cost)
  if state ~= ACTING then return end
  if failed ~= 0 then failed_tools = failed_tools + 1 end
  tokens, cost = tokens + new_tokens, cost + new_cost
  return staying()
end

local function on_reservation(granted, left)
  if state ~= RESERVING then return end
  if granted ~= 0 then return think() end
  if left >= reserve then return QUEUEING end
  return limit ~= 0 and limit or OUT_OF_BUDGET
end

local function on_message(number)
  messages = number ~= 0 and math.max(messages, number) or messages + 1
  return staying()
end

local function on_finish()
  turns = 0
  return staying()
end

local function on_cancel()
  return CANCELLED
end

local function on_timeout()
  if state == THINKING then return backing_off(0) end
  if state == ACTING then failed_tools, asked = failed_tools + pending, 0 end
  return checking()
end

local function on_deadline()
  deadline_due_ms = NEVER
  if state == LISTENING then return OUT_OF_TIME end
  if limit == 0 then return stopping(OUT_OF_TIME) end
  if limit ~= OUT_OF_TIME then return limit end
end

-- Counts an answer to a call. Gives a status if it can't be taken.
local function take_answer(answered_call, index)
  if answered_call ~= call or copies == 0 then return STALE end
  if index < 0 or index >= copies then return REFUSED end
  if pending == 0 then return DUPLICATE end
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
    is_answer = event_call ~= 0
    local objection = is_answer and take_answer(event_call, args[4] + 0)
    if objection then return unchanged(objection) end

    local target =
      rules((args[5] or 0) + 0, (args[6] or 0) + 0, (args[7] or 0) + 0, (args[8] or 0) + 0, (args[9] or 0) + 0)
    if not target then return unchanged(IGNORED) end
    local decision = target == STAY and unchanged(APPLIED) or enter(target, APPLIED)
    store()
    return decision
  end)
end

register_event("reply", on_reply)
register_event("failure", on_failure)
register_event("lost", on_lost)
register_event("result", on_result)
register_event("reservation", on_reservation)
register_event("message", on_message)
register_event("finish", on_finish)
register_event("cancel", on_cancel)

redis.register_function("open", function(keys, args)
  key, now_ms = keys[1], args[1] + 0
  if fetch() then return unchanged(DUPLICATE) end
  local given = {}
  for i = 2, #args, 2 do given[args[i]] = args[i + 1] + 0 end
  max_steps, max_tool_calls = given.max_steps or 50, given.max_tool_calls or NEVER
  max_tokens, max_cost, max_ms = given.max_tokens or 1000000, given.max_cost or NEVER, given.max_ms or NEVER
  max_repeats, max_parallel = given.max_repeats or 3, given.max_parallel or 128
  max_attempts, backoff_ms, turns = given.max_attempts or 5, given.backoff_ms or 500, given.turns or 1
  model_timeout_ms, tool_timeout_ms = given.model_timeout_ms or 600000, given.tool_timeout_ms or 300000
  wrap_up, reserve = given.wrap_up or 0, given.reserve or 0
  steps, turn_start, tool_calls = given.steps or 0, given.turn_start or 0, given.tool_calls or 0
  tokens, cost, messages, seen = given.tokens or 0, given.cost or 0, given.messages or 0, given.seen or 0
  attempts, delay_ms, asked, failed_tools, repeats, last_signature, earlier_signature, limit = 0, 0, 0, 0, 0, 0, 0, 0
  run, call, queued_ms = redis.call("INCR", RUNS), 0, NEVER
  opened_ms, deadline_due_ms = now_ms, due_after(max_ms)
  local decision = enter(checking(), APPLIED)
  store()
  return decision
end)

redis.register_function("close", function(keys, args)
  key = keys[1]
  if not fetch() then return { REFUSED, 0, "" } end
  local closed_run = args[2] + 0
  if closed_run ~= 0 and closed_run ~= run then return unchanged(STALE) end
  if queued_ms ~= NEVER then redis.call("ZREM", TIMERS, key) end
  redis.call("DEL", key)
  return { APPLIED, run, "" }
end)

redis.register_function("fire_timers", function(_, args)
  now_ms = args[1] + 0
  local fired = {}
  for _, due_key in ipairs(redis.call("ZRANGE", TIMERS, "-inf", now_ms, "BYSCORE")) do
    key = due_key
    redis.call("ZREM", TIMERS, key)
    fetch()
    queued_ms = NEVER
    while math.min(deadline_due_ms, timeout_due_ms) <= now_ms do
      local target = (deadline_due_ms <= timeout_due_ms and on_deadline or on_timeout)()
      if target then
        table.insert(fired, key)
        table.insert(fired, enter(target, TIMER))
      end
    end
    store()
  end
  return fired
end)
