-- Every change to a space, each in one atomic step. docs/formats.md describes the keys.
-- A blob is the chunks of one large value, named "ID:COUNT". They lie on any node, so the caller
-- writes and deletes them, and the verbs that change something say which blobs are garbage.
local heads, expiry, bodies, loose, readers = unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function whole(number)
  return string.format('%.0f', number)
end

-- A full Redis refuses only a script's first write, and never one that deletes.
local function write_even_if_full()
  redis.pcall('HDEL', readers, '')
end

-- The head and the expiry of a value that has not expired. If one is missing, it was evicted.
local function look(key)
  local expires = tonumber(redis.call('ZSCORE', expiry, key))
  if expires and expires > 0 and expires <= now then
    return false, nil
  end
  return redis.call('HGET', heads, key), expires
end

local function id_of(head)
  return head and string.match(head, '^%d+ (%x+)') or 'absent'
end

local function let_go(head)
  local id, count = string.match(head or '', '^1 (%x+) ([1-9]%d*) ')
  if id then
    redis.call('ZADD', loose, 0, id .. ':' .. count)
  end
end

local function drop(key)
  let_go(redis.call('HGET', heads, key))
  redis.call('HDEL', heads, key)
  redis.call('HDEL', bodies, key)
  redis.call('ZREM', expiry, key)
end

-- A space whose values all expire goes away by itself, even if nobody comes back to it.
local function set_lifetime()
  local last = redis.call('ZRANGE', expiry, -1, -1, 'WITHSCORES')[2]
  local ends = last and redis.call('ZCOUNT', expiry, 1, '+inf') >= redis.call('HLEN', heads)
    and redis.call('ZCOUNT', expiry, 0, 0) == 0
  for _, key in ipairs({ heads, expiry, bodies }) do
    if ends then
      redis.call('PEXPIREAT', key, whole(last + 1000))
    else
      redis.call('PERSIST', key)
    end
  end
end

-- Drops what has expired, and gives `count` with the blobs that no writer and no reader needs.
local function tidy(count)
  write_even_if_full()
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', expiry, 1, whole(now))) do
    drop(key)
  end
  set_lifetime()
  local due, pinned, garbage = redis.call('ZRANGEBYSCORE', loose, 0, whole(now)), {}, {}
  local pins = redis.call('HGETALL', readers)
  for at = 1, #pins, 2 do
    if (tonumber(string.match(pins[at + 1], '^%d+')) or 0) <= now then
      redis.call('HDEL', readers, pins[at])
    elseif #due > 0 then
      for id in string.gmatch(pins[at + 1], ' (%x+)') do
        pinned[id] = true
      end
    end
  end
  for _, blob in ipairs(due) do
    if not pinned[string.match(blob, '^%x*')] then
      redis.call('ZADD', loose, 0, blob)
      garbage[#garbage + 1] = blob
    end
  end
  return { count, garbage }
end

local function is_leased(blob)
  return (tonumber(redis.call('ZSCORE', loose, blob)) or 0) > now
end

-- A user who may only read gets no pins, and no error.
local function pin(reader, lease, ids)
  write_even_if_full()
  redis.pcall('HSET', readers, reader, whole(now + lease) .. ' ' .. ids)
end

local verbs = {}

function verbs.list()
  return { now, redis.call('HGETALL', heads), redis.call('ZRANGE', expiry, 0, -1, 'WITHSCORES') }
end

-- The keys follow the two arguments.
function verbs.open(reader, lease)
  local found, ids = {}, {}
  for at = 4, #ARGV do
    local head, expires = look(ARGV[at])
    found[at - 3] = { head, expires or false, head and redis.call('HGET', bodies, ARGV[at]) }
    ids[#ids + 1] = string.match(head or '', '^1 (%x+) [1-9]')
  end
  if #ids > 0 then
    pin(reader, lease, table.concat(ids, ' '))
  end
  return found
end

function verbs.pin(reader, lease, ids)
  pin(reader, lease, ids)
  return 1
end

function verbs.begin(blob, lease)
  local garbage = tidy(1)
  redis.call('ZADD', loose, whole(now + lease), blob)
  return garbage
end

function verbs.extend(blob, lease)
  write_even_if_full()
  if is_leased(blob) then
    redis.call('ZADD', loose, whole(now + lease), blob)
  end
  return 1
end

-- Counts 1 if the value is in place, 0 if the condition fails, and -1 if the blob's lease is over.
function verbs.put(key, condition, id, count, size, ttl, vital, body)
  local blob, present = id .. ':' .. count, id_of((look(key)))
  if present == id then
    return tidy(1)
  elseif count ~= '0' and not is_leased(blob) then
    return tidy(-1)
  elseif condition ~= 'always' and condition ~= present then
    return tidy(0)
  end
  if vital == '1' or count ~= '0' then
    write_even_if_full()
  end
  local old = redis.call('HGET', heads, key)
  redis.call('HSET', heads, key, table.concat({ 1, id, count, size, whole(now) }, ' '))
  redis.call('ZADD', expiry, ttl == '0' and 0 or whole(now + ttl), key)
  if count == '0' then
    redis.call('HSET', bodies, key, body)
  else
    redis.call('HDEL', bodies, key)
    redis.call('ZREM', loose, blob)
  end
  let_go(old)
  return tidy(1)
end

-- Keys follow, each with its condition.
function verbs.remove()
  write_even_if_full()
  local count = 0
  for at = 2, #ARGV, 2 do
    local head, expires = look(ARGV[at])
    if (head or expires) and (ARGV[at + 1] == 'always' or ARGV[at + 1] == id_of(head)) then
      drop(ARGV[at])
      count = count + 1
    end
  end
  return tidy(count)
end

function verbs.clear()
  write_even_if_full()
  for _, head in ipairs(redis.call('HVALS', heads)) do
    let_go(head)
  end
  for _, blob in ipairs(redis.call('ZRANGE', loose, 0, -1)) do
    redis.call('ZADD', loose, 0, blob)
  end
  redis.call('DEL', heads, expiry, bodies)
  return tidy(1)
end

-- Gives up a blob, unless its put has happened after all. Its lease may have been lost.
function verbs.abandon(blob, key)
  write_even_if_full()
  if id_of(redis.call('HGET', heads, key)) ~= string.match(blob, '^%x+') then
    redis.call('ZADD', loose, 0, blob)
  end
  return tidy(1)
end

-- Ends a reader's pins.
function verbs.sweep(reader)
  redis.call('HDEL', readers, reader)
  return tidy(1)
end

return verbs[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 9)))
