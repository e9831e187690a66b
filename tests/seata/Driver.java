// The service under load for Seata's AT mode: a plan a line in, a tally a line out.
// tests/benchmark/workloads.rs defines both.
//
// Arguments: the nodes' HTTP addresses, the pool size, and a JDBC URL for each database.

import com.fasterxml.jackson.databind.ObjectMapper;
import com.zaxxer.hikari.HikariDataSource;
import io.seata.core.model.BranchStatus;
import io.seata.core.model.BranchType;
import io.seata.core.model.GlobalStatus;
import io.seata.core.model.ResourceManager;
import io.seata.rm.DefaultResourceManager;
import io.seata.rm.RMClient;
import io.seata.rm.datasource.DataSourceManager;
import io.seata.rm.datasource.DataSourceProxy;
import io.seata.tm.TMClient;
import io.seata.tm.api.GlobalTransaction;
import io.seata.tm.api.GlobalTransactionContext;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.net.URL;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;

public class Driver {
    record Branch(int database, List<String> statements) {}

    record Plan(int clients, double seconds, String mode, List<Branch> branches, int keys, long pause_ms) {}

    record Tally(long done, long failures, String first_failure, double seconds, double p50_ms, double p99_ms) {}

    static final String GROUP = "default_tx_group";
    static final String NO_SQL = "{\"sql\":false}";
    static final int TIMEOUT_MS = 60_000;
    static final List<DataSourceProxy> DATABASES = new ArrayList<>();

    /** Ends at once the phase two of a branch that ran no SQL. */
    static class Resources extends DataSourceManager {
        @Override
        public BranchStatus branchCommit(BranchType type, String xid, long branch, String resource, String data)
                throws io.seata.core.exception.TransactionException {
            return NO_SQL.equals(data) ? BranchStatus.PhaseTwo_Committed : super.branchCommit(type, xid, branch, resource, data);
        }
    }

    public static void main(String[] arguments) throws Exception {
        PrintStream tallies = System.out;
        System.setOut(System.err);
        System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", System.getenv().getOrDefault("SEATA_LOG", "off"));
        System.setProperty("config.type", "file");
        System.setProperty("config.file.name", "file.conf");
        System.setProperty("registry.type", "raft");
        System.setProperty("registry.raft.serverAddr", arguments[0]);
        System.setProperty("service.vgroupMapping." + GROUP, "default");
        // Seata's default gives up on a lock after 30 tries, 10 ms apart. This waits as long as Rescind does.
        System.setProperty("client.rm.lock.retryTimes", "1000");
        System.setProperty("client.rm.reportSuccessEnable", "false");

        awaitLeader(arguments[0].split(",")[0]);
        TMClient.init("bench", GROUP);
        RMClient.init("bench", GROUP);
        DefaultResourceManager.get();
        DefaultResourceManager.mockResourceManager(BranchType.AT, new Resources());
        for (int i = 2; i < arguments.length; i++) {
            HikariDataSource pool = new HikariDataSource();
            pool.setJdbcUrl(arguments[i]);
            pool.setMaximumPoolSize(Integer.parseInt(arguments[1]));
            DATABASES.add(new DataSourceProxy(pool));
        }

        ObjectMapper json = new ObjectMapper();
        BufferedReader plans = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = plans.readLine()) != null; ) {
            tallies.println(json.writeValueAsString(repeat(json.readValue(line, Plan.class))));
        }
        System.exit(0);
    }

    /** A client that starts before the first election never finds the cluster. */
    static void awaitLeader(String node) throws Exception {
        URL metadata = new URL("http://" + node + "/metadata/v1/cluster?group=default");
        String answer = "";
        for (int attempt = 0; attempt < 60; attempt++) {
            try (InputStream body = metadata.openStream()) {
                answer = new String(body.readAllBytes());
            } catch (IOException notUpYet) {
                answer = notUpYet.toString();
            }
            if (answer.contains("LEADER")) return;
            Thread.sleep(1000);
        }
        throw new IllegalStateException("Seata elected no leader: " + answer);
    }

    static Tally repeat(Plan plan) throws InterruptedException {
        long start = System.nanoTime();
        long end = start + (long) (plan.seconds * 1e9);
        List<Long> latencies = Collections.synchronizedList(new ArrayList<>());
        AtomicLong failures = new AtomicLong();
        AtomicReference<String> firstFailure = new AtomicReference<>("");
        List<Thread> clients = new ArrayList<>();
        for (int i = 0; i < plan.clients; i++) {
            clients.add(new Thread(() -> {
                for (long began; (began = System.nanoTime()) < end; ) {
                    try {
                        transact(plan);
                        latencies.add(System.nanoTime() - began);
                    } catch (Exception error) {
                        if (failures.getAndIncrement() == 0) firstFailure.set(error.toString());
                    }
                }
            }));
        }
        clients.forEach(Thread::start);
        for (Thread client : clients) client.join();
        double seconds = (System.nanoTime() - start) / 1e9;

        Collections.sort(latencies);
        return new Tally(latencies.size(), failures.get(), firstFailure.get(), seconds,
                percentileMs(latencies, 50), percentileMs(latencies, 99));
    }

    static double percentileMs(List<Long> sorted, int percent) {
        return sorted.isEmpty() ? 0 : sorted.get((int) ((long) sorted.size() * percent / 100)) / 1e6;
    }

    static void transact(Plan plan) throws Exception {
        GlobalTransaction transaction = GlobalTransactionContext.createNew();
        transaction.begin(TIMEOUT_MS, "bench");
        try {
            if (plan.mode.equals("locks")) takeLocks(transaction.getXid());
            long key = ThreadLocalRandom.current().nextInt(plan.keys) + 1;
            for (Branch branch : plan.branches) run(branch, key);
            if (plan.pause_ms > 0) Thread.sleep(plan.pause_ms);
        } catch (Exception error) {
            transaction.rollback();
            throw error;
        }
        if (plan.mode.equals("rollback")) {
            transaction.rollback();
            if (transaction.getLocalStatus() != GlobalStatus.Rollbacked) {
                throw new IllegalStateException("the rollback ended as " + transaction.getLocalStatus());
            }
        } else {
            transaction.commit();
        }
    }

    static void takeLocks(String xid) throws Exception {
        ResourceManager resources = DefaultResourceManager.get();
        for (DataSourceProxy database : DATABASES) {
            String lock = "account:" + ThreadLocalRandom.current().nextLong(Long.MAX_VALUE);
            resources.branchRegister(BranchType.AT, database.getResourceId(), null, xid, NO_SQL, lock);
        }
    }

    static void run(Branch branch, long key) throws SQLException {
        boolean held = branch.statements.size() > 1;
        try (Connection connection = DATABASES.get(branch.database).getConnection()) {
            if (held) connection.setAutoCommit(false);
            for (String sql : branch.statements) {
                try (PreparedStatement statement = connection.prepareStatement(sql)) {
                    for (int at = -1, index = 1; (at = sql.indexOf('?', at + 1)) >= 0; index++) statement.setLong(index, key);
                    if (sql.startsWith("select")) {
                        try (ResultSet rows = statement.executeQuery()) {
                            rows.next();
                        }
                    } else {
                        statement.executeUpdate();
                    }
                }
            }
            if (held) connection.commit();
        }
    }
}
