#include "cluster/database/schema.hpp"

#include <fmt/core.h>

#include <cstring>

#include "cluster/random.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::cluster {
namespace {

// The statements that run at each commit are functions, whose plans the server keeps even behind a pooler.
//
// A writer locks its own fence FOR KEY SHARE, so a takeover, which changes that key, waits for it or shuts it
// out. An UPDATE would fence as well, but leave a version at each commit, and these pile up during a pg_dump.
// For the same reason the tables that take a row at each commit are only added to.
constexpr std::string_view kCreate = R"sql(DO $create$ BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('agentgpu @'));
  IF EXISTS (SELECT FROM pg_tables WHERE format('"%s"', schemaname) = '@' AND tablename = 'cluster') THEN
    RETURN;
  END IF;
  -- IF NOT EXISTS would need the right to create one, even if it is there.
  IF NOT EXISTS (SELECT FROM pg_namespace WHERE format('"%s"', nspname) = '@') THEN CREATE SCHEMA @; END IF;

  CREATE TABLE @.cluster (version int PRIMARY KEY, id bigint, key bytea, lost_commits timestamptz);
  INSERT INTO @.cluster VALUES (1);
  CREATE TABLE @.lease (single bool PRIMARY KEY CHECK (single), term bigint NOT NULL, token bigint NOT NULL,
    machine bigint NOT NULL, address text NOT NULL, expires timestamptz NOT NULL, resignations bigint NOT NULL,
    lease_ms bigint NOT NULL);
  INSERT INTO @.lease VALUES (true, 0, 0, 0, '', '-infinity', 0, 0);
  CREATE TABLE @.terms (number bigint PRIMARY KEY, token bigint NOT NULL, blocks bigint NOT NULL,
    store_commits bigint NOT NULL);
  CREATE TABLE @.fences (writer text, token bigint, PRIMARY KEY (writer, token));
  INSERT INTO @.fences VALUES ('journal', 0), ('store', 0);
  CREATE TABLE @.machines (id bigint PRIMARY KEY, name text NOT NULL, version text NOT NULL,
    address text NOT NULL, joined timestamptz NOT NULL, expires timestamptz NOT NULL, follows bigint NOT NULL,
    problem text NOT NULL);

  CREATE TABLE @.journal_files (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text UNIQUE);
  CREATE TABLE @.journal_writes (file bigint, number bigint, start bigint NOT NULL, bytes bytea,
    PRIMARY KEY (file, number));
  CREATE TABLE @.store_log (number bigint PRIMARY KEY, page_count bigint NOT NULL, changes bytea NOT NULL);
  INSERT INTO @.store_log VALUES (0, 0, '');
  CREATE TABLE @.store_pages (number bigint PRIMARY KEY, bytes bytea NOT NULL);
  -- The server would take longer to compress them than to write them.
  ALTER TABLE @.journal_writes ALTER bytes SET STORAGE EXTERNAL, SET (toast_tuple_target = 8160);
  ALTER TABLE @.store_log ALTER changes SET STORAGE EXTERNAL, SET (toast_tuple_target = 8160);
  ALTER TABLE @.store_pages ALTER bytes SET STORAGE EXTERNAL, SET (autovacuum_vacuum_scale_factor = 0.02);

  CREATE FUNCTION @.commit_durably() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('synchronous_commit') <> 'remote_apply' THEN
      PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
  END $$;

  -- For what may be lost. A commit that waits for an absent standby would keep its locks and its connection.
  CREATE FUNCTION @.commit_lightly() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('synchronous_commit', 'off', true), set_config('lock_timeout', '1s', true);
  END $$;

  CREATE FUNCTION @.fence(text, bigint) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM @.commit_durably() FROM @.fences WHERE writer = $1 AND token = $2 FOR KEY SHARE;
    IF NOT FOUND THEN RAISE 'another machine has taken the lease'; END IF;
  END $$;

  -- Behind a pooler, a promoted standby can take the primary's place between two statements.
  CREATE FUNCTION @.write_journal(token bigint, bigint, bigint, bigint, bytea) RETURNS void LANGUAGE plpgsql
  SET enable_seqscan = off AS $$ BEGIN
    PERFORM @.fence('journal', $1);
    INSERT INTO @.journal_writes SELECT $2, $3, $4, $5 FROM @.journal_writes WHERE file = $2 AND number = $3 - 1;
    IF NOT FOUND THEN RAISE 'the database has lost commits'; END IF;
  END $$;

  CREATE FUNCTION @.write_store(token bigint, bigint, bigint, bytea) RETURNS void LANGUAGE plpgsql
  SET enable_seqscan = off AS $$ BEGIN
    PERFORM @.fence('store', $1);
    INSERT INTO @.store_log SELECT $2, $3, $4 FROM @.store_log WHERE number = $2 - 1;
    IF NOT FOUND THEN RAISE 'the database has lost commits'; END IF;
  END $$;

  CREATE FUNCTION @.checkpoint_store(token bigint, first_logged bigint, next bigint, count bigint,
    numbers bigint[], pages bytea) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
    PERFORM @.write_store(token, next, count, '');
    INSERT INTO @.store_pages SELECT page, substring(pages FROM place::int * 4096 - 4095 FOR 4096)
      FROM unnest(numbers) WITH ORDINALITY AS given (page, place)
      ON CONFLICT (number) DO UPDATE SET bytes = excluded.bytes;
    DELETE FROM @.store_pages WHERE number >= count;
    DELETE FROM @.store_log WHERE number >= first_logged AND number < next;
  END $$;

  CREATE FUNCTION @.take_lease(old_token bigint, new_token bigint, taker bigint, its_address text, lasts_ms bigint,
    waits interval) RETURNS bool LANGUAGE plpgsql SET lock_timeout = '1s' AS $$ BEGIN
    PERFORM @.commit_durably() FROM @.lease
      WHERE token = old_token AND (machine = taker OR expires + waits < clock_timestamp());
    IF NOT FOUND THEN RETURN false; END IF;
    -- A machine that was cut off just before the last packet of a statement still holds that one's locks.
    PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
      WHERE datname = current_database() AND usename = current_user AND pid <> pg_backend_pid()
        AND xact_start < clock_timestamp() - interval '1 second' AND pid IN (SELECT pid FROM pg_locks
          WHERE relation IN ('@.lease'::regclass, '@.fences'::regclass) AND mode LIKE 'Row%');
    UPDATE @.lease SET term = term + 1, token = new_token, machine = taker, address = its_address,
      lease_ms = lasts_ms, expires = clock_timestamp() + lasts_ms * interval '1 ms'
      WHERE token = old_token AND (machine = taker OR expires + waits < clock_timestamp());
    IF NOT FOUND THEN RETURN false; END IF;
    UPDATE @.fences SET token = new_token;
    RETURN true;
  END $$;
END $create$)sql";

void check_version(Connection& connection) {
  if (connection.run("SELECT to_regclass('@.fences') IS NULL").integer(0, 0) != 0) {
    throw std::runtime_error(connection.url().shown() +
                             " has another program's table `cluster`; name another schema");
  }
  const Result found = connection.run("SELECT version FROM @.cluster");
  const int64_t version = found.rows() == 1 ? found.integer(0, 0) : 0;
  if (version == kSchemaVersion) return;
  throw std::runtime_error(fmt::format("{} has cluster schema version {}; this agentgpu reads version {}",
                                       connection.url().shown(), version, kSchemaVersion));
}

}  // namespace

bool has_cluster(Connection& connection) {
  const bool is_there = connection.run("SELECT to_regclass('@.cluster') IS NOT NULL").integer(0, 0) != 0;
  if (is_there) check_version(connection);
  return is_there;
}

Identity open_cluster(Connection& connection) {
  // A fence must see the takeover that it has waited for.
  if (connection.run("SELECT current_setting('transaction_isolation') LIKE 'read%'").integer(0, 0) == 0) {
    throw std::runtime_error(
        connection.url().shown() +
        ": a cluster needs ALTER ROLE ... SET default_transaction_isolation = 'read committed'");
  }
  if (!has_cluster(connection)) {
    connection.run(kCreate);
    check_version(connection);
  }
  // A block takes no parameters, so these come after it.
  Identity identity{random_id(), random_bytes<Key>()};
  connection.run("UPDATE @.cluster SET id = $1, key = $2 WHERE id IS NULL", identity.id,
                 Blob{shm::as_body(identity.key)});
  const Result found = connection.run("SELECT id, key FROM @.cluster");
  if (found.bytes(0, 1).size() != sizeof(Key))
    throw std::runtime_error(
        fmt::format("{}: the cluster's key must have 32 bytes", connection.url().shown()));
  return {found.integer(0, 0), shm::body_of<Key>(found.bytes(0, 1))};
}

}  // namespace agentgpu::cluster
