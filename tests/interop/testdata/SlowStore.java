import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/** Tiered storage in memory. No segment can be read from it while the file that its setting "stall.file" names exists. */
public class SlowStore implements RemoteStorageManager {
    private static final String LOG = "log";

    private final Map<String, byte[]> files = new ConcurrentHashMap<>();
    private Path stallFile;

    private static String nameOf(RemoteLogSegmentMetadata segment, Object kind) {
        return segment.remoteLogSegmentId().id() + "." + kind;
    }

    @Override
    public void configure(Map<String, ?> settings) {
        stallFile = Path.of(settings.get("stall.file").toString());
    }

    @Override
    public Optional<RemoteLogSegmentMetadata.CustomMetadata> copyLogSegmentData(RemoteLogSegmentMetadata segment, LogSegmentData data)
            throws RemoteStorageException {
        try {
            files.put(nameOf(segment, LOG), Files.readAllBytes(data.logSegment()));
            files.put(nameOf(segment, IndexType.OFFSET), Files.readAllBytes(data.offsetIndex()));
            files.put(nameOf(segment, IndexType.TIMESTAMP), Files.readAllBytes(data.timeIndex()));
        } catch (IOException e) {
            throw new RemoteStorageException(e);
        }
        return Optional.empty();
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start) {
        return fetchLogSegment(segment, start, segment.segmentSizeInBytes() - 1);
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start, int last) {
        while (Files.exists(stallFile)) {
            LockSupport.parkNanos(50_000_000);
        }
        return new ByteArrayInputStream(files.get(nameOf(segment, LOG)), start, last - start + 1);
    }

    @Override
    public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        byte[] index = files.get(nameOf(segment, type));
        if (index == null) {
            throw new RemoteResourceNotFoundException(nameOf(segment, type));
        }
        return new ByteArrayInputStream(index);
    }

    @Override
    public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) {}

    @Override
    public void close() {}
}
